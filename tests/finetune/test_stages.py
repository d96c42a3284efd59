"""Who decides the layer split, with Megatron's own flags and checks. Other tests train under it."""

import argparse
import json
from types import SimpleNamespace

import pytest
import torch
from megatron.training.arguments import add_megatron_arguments

from megatron_dhp.config.dhp import add_dhp_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune import stages
from megatron_dhp.finetune.first_rank import Turn
from megatron_dhp.finetune.saved_split import LoadedCheckpoint, SavedSplit
from megatron_dhp.planner import ModelShape, SizeTable, VisionShape

ENCODER = VisionShape(
    layers=24, hidden=1024, ffn_hidden=4096, patch_width=1536, patches_per_frame=1024, trainable=False
)
SHAPE = dict(hidden=2048, ffn_hidden=6144, heads=16, kv_heads=8, head_dim=128, vocab=151936, vision=ENCODER)
VIDEO, TEXT = (2100, 2048, 8192, 20), (2000, 0, 0, 1999)
LAYOUT = "--pipeline-model-parallel-layout"


@pytest.fixture(scope="module")
def split_of():
    """The layers of each chunk, or None where Megatron is left to split them."""
    parser = add_dhp_arguments(add_megatron_arguments(argparse.ArgumentParser()))

    def run(size, flags="", layers=28, cpu=True, turn=None):
        args = parser.parse_args(f"--num-layers {layers} --pipeline-model-parallel-size 2 {flags}".split())
        vars(args).update(dhp_cpu=cpu, world_size=8, rank=0, virtual_pipeline_model_parallel_size=None)
        corpus = type("Corpus", (list,), {"order": lambda *_: [0], "size_table": lambda *_: SizeTable.checked([size])})
        stages.LayerSplit(args).settle(turn or Turn(is_first=True), corpus([0]), ModelShape(layers=layers, **SHAPE))
        layout = args.pipeline_model_parallel_layout
        return layout and [int(part.strip("E,L").removeprefix("t*")) for part in layout.split("|")]

    return run


def saved(folder, chunks, *, by_rank=False, binds_optimizer=True):
    """A checkpoint as far as the split goes. Without `chunks`, one of an earlier release."""
    (iteration := folder / "iter_0000005").mkdir()
    (folder / "latest_checkpointed_iteration.txt").write_text("5")
    if by_rank:
        (iteration / "mp_rank_00_000").mkdir()
        (iteration / "mp_rank_00_000/model_optim_rng.pt").touch()
    if chunks:
        SavedSplit(stages=2, chunk_layers=chunks, binds_optimizer=binds_optimizer).save(iteration)
    return folder


def test_the_data_decide_and_the_log_names_the_flag(split_of, capsys):
    assert split_of(TEXT)[1] < 14
    first, last = split_of(VIDEO)
    assert first < 14 and f"{LAYOUT} 'E,t*{first}|t*{last},L'" in capsys.readouterr().out
    assert split_of(VIDEO, layers=2) is None and split_of(VIDEO, layers=3) == [1, 2]
    chunks = split_of(VIDEO, "--num-virtual-stages-per-pipeline-rank 3")
    assert len(chunks) == 6 and sum(chunks[::2]) == first


@pytest.mark.parametrize(
    "flags",
    [
        "--decoder-first-pipeline-num-layers 20",
        "--decoder-last-pipeline-num-layers 20",
        "--num-layers-per-virtual-pipeline-stage 7",
        "--account-for-embedding-in-pipeline-split --account-for-loss-in-pipeline-split",
        "--recompute-granularity full --recompute-method block --recompute-num-layers 9",
    ],
)
def test_flags_that_count_a_stages_layers_are_left_alone(flags, split_of):
    assert split_of(VIDEO, flags) is None and split_of(VIDEO, f"{LAYOUT} E,t*20|t*8,L") == [20, 8]


def test_a_given_budget_still_fits_the_first_stage(split_of, monkeypatch):
    monkeypatch.setattr(stages, "accelerator", lambda: "cuda")
    device = SimpleNamespace(name="NVIDIA H100 80GB HBM3", total_memory=80e9)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda index: device)
    assert split_of(TEXT, cpu=False)[0] > 14
    assert split_of(TEXT, "--dhp-max-tokens-per-rank 30000", cpu=False) is None


def test_all_ranks_take_the_choice_of_rank_0(split_of):
    store = torch.distributed.HashStore()
    assert split_of(VIDEO, turn=Turn(True, store)) == split_of(TEXT, turn=Turn(False, store)) != split_of(TEXT)


@pytest.mark.parametrize("chunks", [(20, 8), None])
@pytest.mark.parametrize("by_rank", [False, True])
def test_a_checkpoint_keeps_its_split_unless_only_movable_weights_are_taken(chunks, by_rank, split_of, tmp_path):
    folder, own = saved(tmp_path, chunks, by_rank=by_rank), chunks and list(chunks)
    assert split_of(VIDEO, f"--load {folder}") == own
    for flags in (f"--load {folder} --finetune", f"--load {folder}/new --pretrained-checkpoint {folder}"):
        assert split_of(VIDEO, flags) == (own if by_rank else split_of(VIDEO))


@pytest.mark.parametrize(
    ("kind", "with_optimizer", "message"),
    [
        ({"by_rank": True}, False, "its weights only to"),
        ({}, True, "its optimizer's state only to"),
        ({}, False, None),
        ({"binds_optimizer": False}, True, None),
    ],
)
def test_another_split_is_refused_where_it_cannot_be_loaded(kind, with_optimizer, message, tmp_path):
    args = argparse.Namespace(load=str(saved(tmp_path, (20, 8), **kind)), ckpt_step=None, finetune=False)
    loaded, other = LoadedCheckpoint.of_run(args), SavedSplit(stages=2, chunk_layers=(14, 14), binds_optimizer=True)
    loaded.require_loadable(loaded.split, with_optimizer=True)
    if message is None:
        loaded.require_loadable(other, with_optimizer=with_optimizer)
        return
    with pytest.raises(DHPError, match=rf"{message} .* {LAYOUT} 'E,t\*20\|t\*8,L', and this run has"):
        loaded.require_loadable(other, with_optimizer=with_optimizer)


@pytest.mark.parametrize("change", [{"version": 2}, {"chunk_layers": "many"}])
def test_a_note_that_cannot_be_read_is_named(change, split_of, tmp_path):
    note = saved(tmp_path, (20, 8)) / "iter_0000005/dhp_layers.json"
    note.write_text(json.dumps(json.loads(note.read_text()) | change))
    with pytest.raises(DHPError, match=r"dhp_layers\.json"):
        split_of(VIDEO, f"--load {tmp_path}")
