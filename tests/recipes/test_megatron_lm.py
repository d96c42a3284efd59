import codecs
from importlib.metadata import version

import pytest

from megatron_dhp import DHPError
from megatron_dhp.config.unsupported import UNSUPPORTED
from megatron_dhp.demo.job import demo_flags
from megatron_dhp.recipes.keys import known_keys
from tests.cli.test_check import MODELS, TRAP
from tests.finetune import jobs


def settings(args):
    return {name: value for name, value in vars(args).items() if not name.startswith("dhp_config")}


def test_a_recipe_equals_the_flags_that_it_stands_for(parse):
    flags = """
        --dhp --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32
        --group-query-attention --num-query-groups 8 --normalization RMSNorm --swiglu --disable-bias-linear
        --untie-embeddings-and-output-weights --position-embedding-type rope --rotary-base 500000 --use-rope-scaling
        --rope-scaling-factor 8 --seq-length 131072 --max-position-embeddings 131072 --hidden-dropout 0
        --attention-dropout 0 --tensor-model-parallel-size 2 --sequence-parallel
        --calculate-per-token-loss --train-iters 1000
        --global-batch-size 128 --micro-batch-size 1 --lr 5e-6 --min-lr 5e-7 --use-distributed-optimizer
        --lr-decay-style cosine --lr-warmup-fraction 0.03 --bf16 --save-interval 200 --log-interval 1
        --overlap-grad-reduce --overlap-param-gather --distributed-timeout-minutes 30
    """
    from_recipes = parse("--dhp-config", "long-context-sft", "--dhp-config", "configs/cluster-16.yaml", vlm=False)
    assert settings(from_recipes) == settings(parse(*flags.split(), vlm=False))


@pytest.mark.skipif(version("megatron-core").startswith("0.17."), reason="it lacks the flags of a few keys")
def test_every_key_has_an_argument(parse):
    names = {*vars(parse()), "mixed_precision", *(feature.name for feature in UNSUPPORTED)}
    assert [key for key, entry in known_keys().items() if entry.argument not in names] == []


def test_later_recipes_win_and_flags_win_over_all(parse, recipe):
    first = recipe("optimizer: {lr: 1, min_lr: 1, clip_grad: 3}\nrng: {seed: 7}\ndhp: {enabled: true}", "first.yaml")
    second = recipe("optimizer: {lr: 2, min_lr: 2}\nrng: {seed: null}\nmodel:\n  # seq_length: 8\n", "second.yaml")
    args = parse("--clip-grad=1.0", "--dhp-config", first, "--lr", 3, "--dhp-config", second)
    assert (args.lr, args.min_lr, args.clip_grad, args.seed, args.dhp) == (3, 2, 1, 1234, True)
    assert not parse("--dhp-config", first, "--dhp-config", "dhp.enabled=false").dhp


def test_a_bare_off_is_the_word(parse, recipe):
    assert parse("--dhp-config", recipe("dhp:\n  recompute: off\n")).dhp_recompute == "off"
    assert parse("--dhp-config", "dhp.recompute=off").dhp_recompute == "off"


def test_a_flag_withdraws_what_it_contradicts(parse, recipe):
    full = recipe("model: {recompute_granularity: full, recompute_method: uniform, recompute_num_layers: 1}")
    flags = "--fp16 --train-samples 64 --lr-warmup-samples 8 --recompute-granularity selective --cp-comm-type p2p"
    args = parse("--dhp-config", "qwen3-vl-8b", "--dhp-config", "static-a2a-p2p", "--dhp-config", full, *flags.split())
    assert args.fp16 and not args.bf16
    assert args.train_iters is args.lr_warmup_fraction is args.recompute_method is None
    assert args.hierarchical_context_parallel_sizes is None


def test_files_as_people_save_them(parse, recipe):
    text = "model:\r\n  attention_backend: flash\r\n\r\ntrain.train_iters: 1e3\r\ndataset:\r\n  data_path: [0.3, a b]"
    args = parse("--dhp-config", recipe(codecs.BOM_UTF8 + text.encode()))
    assert (args.attention_backend.name, repr(args.train_iters), args.data_path) == ("flash", "1000", ["0.3", "a b"])


@pytest.mark.parametrize(
    ("text", "flags", "message"),
    [
        (TRAP, [], r"(?s)broken gradients.*recipe.yaml:3"),
        ("model: {hf_model_id: x}", [], r"recipe.yaml:1: .*needs the flag --hf-model"),
        ("model: {normalization: RMS}", [], r"recipe.yaml:1: .*give one of LayerNorm"),
        ("rng: {seed: 1}", ["--yaml-cfg", "other.yaml"], r"use one of them"),
    ],
)
def test_refusals(parse, recipe, text, flags, message):
    with pytest.raises(DHPError, match=message):
        parse("--dhp-config", recipe(text), *flags, vlm=False)


@pytest.mark.parametrize("model", MODELS)
def test_megatrons_own_validation_accepts_the_shipped_recipes(parse, monkeypatch, model):
    from megatron.training import arguments

    monkeypatch.setenv("CUDA_DEVICE_MAX_CONNECTIONS", "1")
    monkeypatch.setattr(arguments, "get_device_arch_version", lambda: 9)
    # What pretrain_vlm.py takes from the checkpoint
    sizes = [] if model == "long-context-sft" else ["--hidden-size", 5376, "--max-position-embeddings", 1 << 18]
    for ranks, more in ((8, "dhp.enabled=true"), (64, "ascend-910b")):
        recipes = [f"--dhp-config={name}" for name in (model, f"cluster-{ranks}", more)]
        args = parse(*recipes, *sizes, "--tokenizer-type", "NullTokenizer", vlm=bool(sizes), world_size=ranks)
        assert arguments.validate_args(args).global_batch_size == 8 * ranks


def test_the_demo_trains_under_a_users_recipe(tmp_path, recipe):
    own = recipe("train: {train_iters: 2, global_batch_size: 3}\nvlm: {video_max_frames: 4}\ndhp: {solver: paper}")
    run = jobs.train(1, demo_flags(tmp_path, 1, None, None, ["--dhp-config", own, "--dhp-cpu"]))
    assert [(len(step["sizes"]), step["solver"]) for step in run.steps] == [(3, "paper")] * 2
