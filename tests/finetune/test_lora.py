"""LoRA in Megatron's loop, against peft on transformers' own model."""

import contextlib
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file
from torch.utils._python_dispatch import TorchDispatchMode

from megatron_dhp.cli import main
from megatron_dhp.models.megatron_checkpoint import read_parameters
from tests import recomputing
from tests.finetune import spies
from tests.finetune.jobs import OVERLAP, PP2, RECOMPUTE, TP2, assert_same_training, flags_for, train
from tests.finetune.reference import corpus_of, load_model, model_inputs, train_reference
from tests.finetune.test_engine_layers import _with_engine_spec
from tests.finetune.test_plans import record, write_manifest

RANK, ALPHA = 3, 5
LORA = ["--lora-rank", RANK, "--lora-alpha", ALPHA]
SP, VIRTUAL = "--sequence-parallel", ["--num-layers-per-virtual-pipeline-stage", 1]


@pytest.fixture
def peft():
    return pytest.importorskip("peft")


def our_name(name):
    module, _, matrix = name.removeprefix("model.").partition(".lora_")
    return f"adapters.{module}.{matrix[0]}" if matrix else f"tower.{module}"


@pytest.fixture
def with_peft(peft, manifest, tmp_path):
    """Trains the reference. Its B start away from zero, where A would have no gradient."""

    def run(folder, targets, steps, also=(), data=manifest, **options):
        made = SimpleNamespace(start={})

        def adapt(model):
            torch.manual_seed(0)
            made.model = peft.inject_adapter_in_model(
                peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules=targets), model
            )
            for name, parameter in model.named_parameters():
                if "lora_B" in name:
                    torch.nn.init.normal_(parameter, std=0.05)
                if "lora_" in name:
                    made.start[our_name(name)] = parameter.detach().clone()
                parameter.requires_grad_("lora_" in name or any(part in name for part in also))

        made.steps = train_reference(folder, data, steps=steps, adapt=adapt, **options)
        made.gradients = {our_name(name): gradient for name, gradient in made.steps[0]["gradients"].items()}
        torch.save(made.start, tmp_path / "start.pt")
        made.spy = partial(observe, tmp_path / "start.pt")
        return made

    return run


class Products(TorchDispatchMode):
    """Counts the matrix products that use a weight, and the others whose result has the shape of a frozen one only."""

    def __init__(self, weights, seen):
        super().__init__()
        self.storages, self.seen = {weight.untyped_storage().data_ptr() for weight in weights}, seen
        self.shapes = {frozenset(weight.shape) for weight in weights if weight.ndim == 2}
        self.shapes -= {frozenset(weight.shape) for weight in weights if weight.requires_grad}

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        if function.overloadpacket in (torch.ops.aten.mm, torch.ops.aten.addmm, torch.ops.aten.addmm_):
            left, right = args[-2:]
            is_thin = min(len(left), *right.shape) <= 4 * RANK  # as those of up to four fused adapters are
            if {left.untyped_storage().data_ptr(), right.untyped_storage().data_ptr()} & self.storages:
                self.seen["with weights"] += 1
            elif not is_thin and frozenset((len(left), right.shape[1])) in self.shapes:
                self.seen["of frozen"] += 1
        return function(*args, **kwargs or {})


def observe(start, *others):
    """Starts from the reference's adapters, and notes the run's own start, its first gradients and what it holds."""
    from megatron.core.utils import unwrap_model
    from megatron.training import training

    from megatron_dhp.finetune import job

    seen = {
        "own start": {},
        "gradients": {},
        "with weights": 0,
        "of frozen": 0,
        "others": [other() for other in others],
    }
    train_step, values = training.train_step, torch.load(start)

    def replace_start(result, model, *args):
        for name, parameter in model.adapters.named_parameters("adapters"):
            seen["own start"][name] = parameter.detach().clone()
            parameter.data.copy_(values[name])

    def note_gradients(result, chunks, *args, **kwargs):
        for chunk in [] if seen["gradients"] else chunks:
            spies._gather_gradient_shards(chunk)
            held = [(name, p) for name, p in unwrap_model(chunk).named_parameters() if hasattr(p, "main_grad")]
            seen["gradients"] |= {name: parameter.main_grad.clone() for name, parameter in held}

    def first_step(forward_step, data, chunks, optimizer, *args, **kwargs):
        training.train_step = train_step
        # Megatron's router forms its small gradient even if frozen, and drops it.
        weights = [p for chunk in chunks for name, p in chunk.named_parameters() if ".router." not in name]
        with Products(weights, seen):
            result = train_step(forward_step, data, chunks, optimizer, *args, **kwargs)
        seen["stray"] = sum(p.grad is not None for chunk in chunks for p in chunk.parameters() if not p.requires_grad)
        seen["optimized"] = sum(p.numel() for group in optimizer.param_groups for p in group["params"])
        return result

    spies._around(job, "add_adapters", after=replace_start)
    spies._around(training, "finalize_model_grads", after=note_gradients)
    training.train_step = first_step
    return seen


def assert_only_adapters_learn_as_pefts(run, reference):
    assert {name for seen in run.values for name in seen["gradients"]} == reference.gradients.keys()
    for seen in run.values:
        for name, gradient in seen["gradients"].items():
            expected = reference.gradients[name]
            assert (gradient - expected).norm() < 1e-4 * (expected.norm() + 1e-6), name
        assert 0 < seen["optimized"] <= sum(gradient.numel() for gradient in seen["gradients"].values())
        assert seen["with weights"] > 0 and seen["of frozen"] == seen["stray"] == 0


def test_a_pipeline_trains_resumes_under_another_layout_and_is_exported(
    peft, with_peft, checkpoint, manifest, tmp_path
):
    base, saved = checkpoint(), tmp_path / "saved"
    reference = with_peft(base, r".*language_model.*_proj", 3, also=("merger",))
    flags = flags_for(base, manifest, tmp_path / "log", *LORA, "--lora-train-projector", *OVERLAP, steps=3)
    flags += [*recomputing.AUTO.split(), "--save", str(saved), "--load", str(saved)]
    layout = [str(flag) for flag in (*TP2, SP, *PP2, *VIRTUAL, "--exit-interval", 2)]
    first = train(4, flags + layout, partial(without_exit, reference.spy, recomputing.vary_recompute))
    assert_only_adapters_learn_as_pefts(first, reference)
    assert all(seen["others"][0] for seen in first.values), "no layer was run twice"
    assert read_parameters(saved / "iter_0000002").keys() == reference.gradients.keys()

    second = train(3, flags, reference.spy)
    assert "[dhp] step 2 " not in second.output
    assert_same_training(second.steps, reference.steps)
    for name, start in (item for seen in first.values for item in seen["own start"].items()):
        assert torch.equal(start, second.values[0]["own start"][name])
        bound = start.shape[1] ** -0.5 if name.endswith("A") else 0  # as peft draws them
        assert 0.9 * bound <= start.abs().max() <= bound

    assert main(["export", str(saved), "--output", str(tmp_path / "merged")]) == 0
    assert main(["export", str(saved), "--output", str(tmp_path / "adapter"), "--adapter"]) == 0
    assert load_file(tmp_path / "merged/model.safetensors").keys() == load_file(base / "model.safetensors").keys()
    corpus = corpus_of(base, manifest)
    inputs = model_inputs(corpus, next(n for n in range(32) if corpus.sample(n).frames), reference.model.config)
    for model in (
        load_model(tmp_path / "merged"),
        peft.PeftModel.from_pretrained(load_model(base), tmp_path / "adapter"),
    ):
        torch.testing.assert_close(model(**inputs).logits, reference.model(**inputs).logits, atol=1e-4, rtol=1e-4)


def without_exit(spy, *others):
    """--exit-interval ends the process, and with it what the spy saw."""
    from megatron_dhp.finetune import training

    def pretrain(original, *args, **kwargs):
        with contextlib.suppress(SystemExit):
            original(*args, **kwargs)

    training.older_core.pretrain = partial(pretrain, training.older_core.pretrain)
    return spy(*others)


def test_some_modules_of_fused_products_behind_fused_norms(with_peft, checkpoint, tmp_path):
    base, targets = checkpoint("qwen2"), ["q_proj", "v_proj", "up_proj", "layers.1.mlp.down_proj"]
    data = write_manifest(tmp_path / "texts.jsonl", [record("?", "Red ball. " * n) for n in range(1, 9)])
    reference = with_peft(base, targets, 2, data=data, video=False)
    flags = [*LORA, "--lora-targets", "q_proj,v_proj", *targets[2:], *TP2, *RECOMPUTE]
    run = train(
        2,
        flags_for(base, data, tmp_path / "log", *flags, steps=2, video=False),
        partial(reference.spy, _with_engine_spec),
    )
    assert all(seen["others"][0] for seen in run.values), "the layers were not built from the engine's spec"
    assert_only_adapters_learn_as_pefts(run, reference)
    assert_same_training(run.steps, reference.steps)


def test_delta_nets_gated_attention_and_shared_experts(with_peft, checkpoint, manifest, tmp_path):
    base = checkpoint("qwen3_5_moe")
    reference = with_peft(base, r".*language_model.*(_attn|shared_expert)\.\w*proj\w*", 2)
    flags = [*LORA, *TP2, SP, "--expert-model-parallel-size", 2, *OVERLAP, *recomputing.AUTO.split()]
    flags += ["--dhp-solver", "static", "--dhp-static-degree", 2, "--save", tmp_path / "saved"]
    run = train(
        4,
        flags_for(base, manifest, tmp_path / "log", *flags, steps=2),
        partial(reference.spy, recomputing.vary_recompute),
    )
    assert_only_adapters_learn_as_pefts(run, reference)
    assert_same_training(run.steps, reference.steps)
    assert read_parameters(tmp_path / "saved/iter_0000002").keys() == reference.gradients.keys()
