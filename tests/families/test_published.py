"""One short run of each published checkpoint, by its hub name and in fp32, on real photographs and footage."""

import json

from megatron_dhp.cli import main
from megatron_dhp.data.corpus import open_corpus
from megatron_dhp.data.processors import load_processor
from megatron_dhp.data.settings import DataSettings
from tests.families.published import FOOTAGE, Transformers, download, example_rows
from tests.finetune.jobs import assert_same_training, train

TOLERANCE = 5e-5  # processors round fp32 sums of these sizes up to 2.4e-5 apart
SPLIT_IN_3 = ["--dhp-solver", "static", "--dhp-static-degree", 3, "--dhp-a2a-size"]


def manifest_of(rows, folder):
    (folder / "train.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
    return folder / "train.jsonl"


def assert_same_tokens(name, rows, folder, theirs, **sampling):
    settings = DataSettings(**sampling)
    corpus = open_corpus([(None, str(manifest_of(rows, folder)))], load_processor(name, settings), settings)
    for number, row in enumerate(rows):
        sample, expected = corpus.sample(number), theirs.labelled(row)
        assert sample.tokens.tolist() == expected["input_ids"][0].tolist()
        assert sample.supervised[1:].tolist() == (expected["labels"][0, 1:] != -100).tolist()


def fine_tune(name, rows, folder, ranks, steps, *extra):
    """Every step's batch is all the rows."""
    flags = [
        *("--dhp", "--dhp-cpu", "--hf-model", name, "--data-path", manifest_of(rows, folder), "--lr", 1e-4),
        *("--global-batch-size", len(rows), "--train-iters", steps, "--dhp-step-log", folder / "steps.jsonl", *extra),
    ]
    return train(ranks, [str(flag) for flag in flags])


def test_smolvlm_on_a_photograph_as_an_all_to_all(tmp_path):
    name, rows = "HuggingFaceTB/SmolVLM-256M-Instruct", example_rows(tmp_path)
    assert_same_tokens(name, rows[:2], tmp_path, Transformers(download(name)))  # in 17 and 13 tiles
    start = Transformers(download(name), do_image_splitting=False)
    assert_same_tokens(name, rows, tmp_path, start, image_max_tiles=1)
    expected = start.first_step(rows[1:2], freeze_encoder=True)
    run = fine_tune(name, rows[1:2], tmp_path, 3, 1, "--image-max-tiles", 1, "--freeze-encoder", *SPLIT_IN_3, 3)
    assert_same_training(run.steps, [expected], TOLERANCE)
    assert run.shapes() == {(3, 1)}


def test_smollm2_learns_its_answer_as_a_ring(tmp_path):
    name, chat = "HuggingFaceTB/SmolLM2-135M-Instruct", example_rows(tmp_path, "--text")[1]
    rows, answer = [chat, {"text": "The museum has eight exhibits."}], chat["messages"][-1]["content"]
    start = Transformers(download(name))
    assert_same_tokens(name, rows, tmp_path, start)
    assert start.greedy_answer(chat) != answer
    expected = start.first_step(rows, freeze_encoder=False)
    saving = ["--save", tmp_path / "out", "--no-save-optim", "--lr-decay-style", "constant"]
    run = fine_tune(name, rows, tmp_path, 3, 4, *SPLIT_IN_3, 1, *saving)
    assert_same_training(run.steps[:1], [expected], TOLERANCE)
    assert run.shapes() == {(1, 3)}
    assert main(["export", str(tmp_path / "out"), "--output", str(tmp_path / "tuned")]) == 0
    assert Transformers(tmp_path / "tuned").greedy_answer(chat) == answer


def test_footage_has_the_tokens_of_smolvlm2s_processor(tmp_path):
    name = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
    turns = [{"role": "user", "content": "<video>What is this?"}, {"role": "assistant", "content": "A phone call."}]
    rows = [{"video": str(FOOTAGE / "carphone_pristine.mp4"), "messages": turns}]
    assert_same_tokens(name, rows, tmp_path, Transformers(download(name, weights=()), do_sample_frames=True))
