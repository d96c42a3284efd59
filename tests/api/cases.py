"""Inside a rank: the API on real models, against transformers on one whole sample at a time."""

import re
import runpy
import sys
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.distributed as dist

from megatron_dhp import DHPConfig, DHPError
from tests.finetune import reference

CLOSE = dict(rtol=1e-4, atol=1e-4)


def text_samples(lengths, seed=0):
    """Some begin alike. One has no supervised token, and one has gaps between them."""
    from megatron_dhp.api import Sample

    chance = np.random.default_rng(seed)
    prompt, samples = chance.integers(1, 250, 150), []
    for number, length in enumerate(lengths):
        answer = chance.integers(1, 250, 0 if number == 4 else 3 + 7 * number)
        sample = Sample.of(prompt if length is None else chance.integers(1, 250, length), answer)
        supervised = sample.supervised & (np.arange(len(sample.tokens)) % 5 > 0 if number == 3 else True)
        weights = chance.normal(size=supervised.sum()).astype(np.float32)
        samples.append(replace(sample, supervised=supervised, temperature=0.7 + number / 5, columns={"w": weights}))
    return samples


def coupled_loss(entry):
    """Not linear, a mean over each sample, and joined over the entry."""
    members = entry if isinstance(entry, tuple) else (entry,)
    means = [((m.log_probs + m.entropy.square()) * m["w"]).sum() / max(1, len(m["w"])) for m in members]
    margin = sum(mean * (-1) ** number for number, mean in enumerate(means))
    return torch.nn.functional.softplus(margin / 10), {"margin": margin, "members": len(members)}


def entries_of(samples):
    return [(samples[0], samples[1]), *samples[2:5], tuple(samples[5:])]


def own_share(entries):
    """The first rank brings nothing, unless it is alone. The last brings most."""
    last = dist.get_world_size() - 1
    return [number for number in range(len(entries)) if min(1 + number, last) == dist.get_rank()]


def reference_values(model, sample, inputs=None):
    from megatron_dhp.api import TokenValues

    tokens, wanted = torch.as_tensor(sample.tokens), torch.as_tensor(sample.supervised)[1:]
    logits = model(**inputs or {"input_ids": tokens[None]}).logits[0, :-1][wanted] / sample.temperature
    drawn = torch.distributions.Categorical(logits=logits, validate_args=False)
    log_probs = logits.log_softmax(1).gather(1, tokens[1:][wanted, None])[:, 0]
    return TokenValues(log_probs, drawn.entropy(), columns={k: torch.as_tensor(v) for k, v in sample.columns.items()})


def flat(entries):
    return [member for entry in entries for member in (entry if isinstance(entry, tuple) else [entry])]


def assert_values(found, expected):
    assert [isinstance(entry, tuple) for entry in found] == [isinstance(entry, tuple) for entry in expected]
    for ours, theirs in zip(flat(found), flat(expected), strict=True):
        torch.testing.assert_close((ours.log_probs, ours.entropy), (theirs.log_probs, theirs.entropy), **CLOSE)


def assert_gradients(planned, chunks, model):
    """They are read as weights are, once those have been seen to be right."""
    assert dict(planned.hf_weights()).keys() == model.state_dict().keys()
    torch.testing.assert_close(dict(planned.hf_weights()), dict(model.state_dict()), rtol=0, atol=0)
    parameters = [parameter for chunk in chunks for parameter in chunk.parameters()]
    weights = [parameter.data for parameter in parameters]
    for parameter in parameters:
        parameter.data = parameter.main_grad
    found = dict(planned.hf_weights())
    for parameter, weight in zip(parameters, weights, strict=True):
        parameter.data = weight
    for name, parameter in model.named_parameters():
        expected = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        assert (found[name] - expected).norm() <= 1e-4 * expected.norm() + 1e-7, name


def assert_like_transformers(job, folder, samples, budget, inputs=None, divide_by="entries", **options):
    """Returns the planned model."""
    chunks = job.load(folder, **options)
    planned, model = job.plan(chunks, config=DHPConfig(max_tokens_per_rank=budget)), reference.load_model(folder)
    expected = entries_of([reference_values(model, s, inputs and inputs[n]) for n, s in enumerate(samples)])
    entries = entries_of(samples)
    mine = own_share(entries)
    losses = [coupled_loss(entry) for entry in expected]
    divisor = {"entries": len(entries), "tokens": sum(s.supervised.sum() for s in samples)}.get(divide_by, divide_by)
    total = sum(loss for loss, _ in losses) / divisor
    total.backward()

    assert_values(planned.score([entries[n] for n in mine], entropy=True), [expected[n] for n in mine])
    for _ in range(2):  # the second call's gradients replace the first's
        trained = planned.train([entries[n] for n in mine], coupled_loss, entropy=True, divide_by=divide_by)
    assert_values(trained.values, [expected[n] for n in mine])
    assert trained.loss == pytest.approx(total.item(), rel=1e-4)
    assert trained.entry_losses == pytest.approx([losses[n][0].item() for n in mine], rel=1e-4)
    assert [each["members"] for each in trained.entry_metrics] == [losses[n][1]["members"] for n in mine]
    assert trained.metrics["margin"] == pytest.approx(np.mean([m["margin"].item() for _, m in losses]), abs=1e-3)
    assert_gradients(planned, chunks, model)
    return planned


LENGTHS = [None, None, 290, 20, 9, None, 40, None]


def vision_samples(folder, manifest):
    from megatron_dhp.api import Sample

    corpus, config = reference.corpus_of(folder, manifest), reference.load_model(folder).config
    indices = [0, 0, 1, 2, 3, 4, 5]
    samples = [Sample.from_corpus(corpus, index) for index in indices]
    inputs = [reference.model_inputs(corpus, index, config) for index in indices]
    samples[1] = other = Sample.of(samples[0], [5, 6, 7])
    tokens = torch.from_numpy(other.tokens)[None]
    types = (tokens == config.image_token_id) + 2 * (tokens == config.video_token_id)
    inputs[1] |= {"input_ids": tokens, "mm_token_type_ids": types}
    assert other.frames
    for each in inputs:
        del each["labels"]
    return [s.with_columns(w=torch.linspace(-1, 2, int(s.supervised.sum()))) for s in samples], inputs


def assert_mistakes_stop_every_rank(job, planned):
    from megatron_dhp.api import Sample

    good, is_last = Sample.of([1, 2, 3], [4, 5], w=torch.ones(2)), job.rank == job.ranks - 1

    def total(values):
        return (values.log_probs * values["w"]).sum()

    mistakes = {
        "give a list": good,
        "give a Sample": [[]],
        "has the token 100000": [Sample.of([1], [100000])],
        "tokens of float": [Sample([1.5, 2], [0, 1])],
        "true or false for each": [Sample([1, 2], [0, 0.5])],
        "first token supervised": [Sample.of(np.zeros(0, int), [3])],
        "temperature 0": [replace(good, temperature=0)],
        "positions of the shape": [replace(good, positions=[0, 1])],
        r"tokens of int64 \[2, 2\]": [Sample.of([[1, 2], [3, 4]], [[5], [6]])],
        "cannot be sent": [good.with_columns(f=lambda: 0)],
        "too long for the pool": [Sample.of([1] * 5000, [2])],
        f"failed on entry 0 of rank {job.ranks - 1}: it has no column 'w'": [Sample.of([1], [2])],
        "the loss is nan on mine": [replace(good.with_columns(w=torch.nan), name="mine")],
    }
    for message, entries in mistakes.items():
        with pytest.raises(DHPError, match=message):
            planned.train(entries if is_last else [good], total)
    for message, call in {
        "return a tensor of one number": lambda: planned.train([good] * is_last, lambda values: values.log_probs),
        "one number for each": lambda: planned.train([good] * is_last, lambda v: (total(v), {"all": v.log_probs})),
        "make the same calls": lambda: planned.score([good]) if is_last else planned.train([good], total),
        "no sample on any rank": lambda: planned.train([], total),
        "divide_by is 0": lambda: planned.train([good], total, divide_by=0),
    }.items():
        with pytest.raises(DHPError, match=message):
            call()
    with pytest.raises(DHPError, match="max_tokens_per_rank=100 on rank 0 and 101 on rank 1"):
        job.plan(planned._model.chunks, config=DHPConfig(max_tokens_per_rank=100 + job.rank))
    assert planned.score([]) == []
    assert len(planned.train([good] * is_last, total).values) == is_last, "the job goes on after a mistake"


def stock_model(value_head=False, **settings):
    """Megatron's own `GPTModel`, with the same weights at every call."""
    from megatron.core import parallel_state
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    class ValueHead(torch.nn.Linear):
        gather_output = False

        def forward(self, hidden, **unused):
            return super().forward(hidden), None

    torch.manual_seed(0)
    config = TransformerConfig(
        **dict(num_layers=2, hidden_size=16, num_attention_heads=2, hidden_dropout=0, attention_dropout=0) | settings,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        normalization="RMSNorm",
        use_cpu_initialization=True,
        init_method_std=0.3,
        calculate_per_token_loss=True,
    )
    model = GPTModel(
        config, get_gpt_layer_local_spec(normalization="RMSNorm"), 256, 512, position_embedding_type="rope"
    )
    if value_head:
        model.output_layer = ValueHead(16, 1)
    return model, lambda: DistributedDataParallel(
        config, DistributedDataParallelConfig(overlap_grad_reduce=True), model
    )


def assert_stock_models_are_like_megatrons(job):
    """A value head, a hooked output layer and the plain one, against Megatron's own attention on whole samples."""
    from megatron_dhp import stock_attention

    samples = text_samples([None, 200, 7, None, 3])
    mine = own_share(samples)
    for kind in ("values", "hooked", "plain"):
        (ours, wrap), options = stock_model(kind == "values"), {"value_head": kind == "values", "words": 250}
        with stock_attention():
            theirs = stock_model(kind == "values")[0]
        if kind == "hooked":
            for each in (ours, theirs):
                each.output_layer.register_forward_hook(lambda layer, args, output: (output[0].tanh(), None))
        expected = []
        for sample in samples:
            tokens, wanted = torch.as_tensor(sample.tokens)[None], torch.as_tensor(sample.supervised)[1:]
            hidden = torch.ones(1, 1, tokens.shape[1], tokens.shape[1], dtype=torch.bool).triu(1)
            logits = theirs(tokens, None, hidden, runtime_gather_output=True)[0, :-1][wanted]
            log_probs = (logits[:, :250] / sample.temperature).log_softmax(1)
            expected.append(
                logits[:, 0] if kind == "values" else log_probs.gather(1, tokens[0, 1:][wanted, None])[:, 0]
            )
        (sum(each.square().sum() for each in expected) / 7).backward()

        planned = job.plan(wrap(), config=DHPConfig(max_tokens_per_rank=160), **options)
        field = "values" if kind == "values" else "log_probs"
        for _ in range(2):
            trained = planned.train(
                [samples[n] for n in mine], lambda v, field=field: getattr(v, field).square().sum(), divide_by=7
            )
        torch.testing.assert_close([getattr(v, field) for v in trained.values], [expected[n] for n in mine], **CLOSE)
        for (name, found), other in zip(ours.named_parameters(), theirs.parameters(), strict=True):
            assert (found.main_grad - other.grad).norm() <= 1e-4 * other.grad.norm() + 1e-6, (kind, name)


def assert_loops_mistakes_are_refused(job, folders):
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    from megatron_dhp.api import Sample
    from megatron_dhp.batch.sample import Frame
    from megatron_dhp.data.processors import load_processor

    config, good = DHPConfig(max_tokens_per_rank=256), Sample.of([1, 2, 3], [4, 5], w=np.arange(2.0)[::-1])

    def total(values):
        return (values.log_probs * values["w"]).sum()

    chunks = job.load(folders["qwen3"], distributed_optimizer=True)
    with pytest.raises(DHPError, match="use_distributed_optimizer=True"):
        job.plan(chunks, get_megatron_optimizer(OptimizerConfig(lr=1e-3), chunks), config).train([good], total)
    with pytest.raises(DHPError, match="is in fp16"):
        job.plan(job.load(folders["qwen3"], dtype=torch.float16), config=config).train([good], total)

    planned = job.plan(chunks := job.load(folders["qwen3_vl"]), config=config)
    assert planned._model.promised_bytes > 0, "the earlier models' optimizers have yet to take their memory"
    with torch.inference_mode():
        (scored,) = planned.score([good])
    torch.testing.assert_close(planned.train([good], total).values[0].log_probs, scored.log_probs, **CLOSE)
    processor = load_processor(str(folders["qwen3_vl"]))
    frame = Frame(2, 9, 36, (1, *[3 * processor.sampler.cell] * 2))
    pixels = torch.zeros(*frame.shape, 3, dtype=torch.uint8)
    seen = Sample([1] * 14, np.arange(14) >= 12, good.columns, 1, processor.positions(14, [frame]), [frame], [pixels])
    planned.train([seen], total)
    for message, changes in {
        "need positions": {"positions": None},
        "pixels of torch.float32": {"pixels": [pixels / 255]},
        "resized pictures": {"pixels": [pixels[0]]},
        "never makes": {"frames": [replace(frame, tokens=8)]},
    }.items():
        with pytest.raises(DHPError, match=message):
            planned.train([replace(seen, **changes)] * (job.rank == job.ranks - 1), total)
    assert not any(parameter.main_grad.any() for parameter in chunks[0].parameters())


def assert_a_step_after_scoring_is_gathered(job):
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    model, shards = stock_model()[0], {"use_distributed_optimizer": True, "overlap_param_gather": True}
    chunk = DistributedDataParallel(
        model.config, DistributedDataParallelConfig(overlap_grad_reduce=True, **shards), model
    )
    optimizer = get_megatron_optimizer(OptimizerConfig(lr=0.1, **shards), [chunk])
    planned, samples = job.plan(chunk, optimizer, DHPConfig(max_tokens_per_rank=160)), text_samples([7])
    planned.train(samples, lambda values: values.log_probs.sum())
    planned.score(samples)
    optimizer.step()
    assert not any(group.param_gather_dispatched for group in chunk.bucket_groups)
    (found,) = planned.score(samples)
    chunk.start_param_sync(force_sync=True)
    torch.testing.assert_close(found.log_probs, planned.score(samples)[0].log_probs)


def regrouped(**sizes):
    from megatron.core import parallel_state

    from megatron_dhp.api import Job

    parallel_state.destroy_model_parallel()
    return Job(**sizes)


def on_three_ranks(folders, manifest):
    dist.init_process_group("gloo")
    with regrouped() as job:
        with torch.device("meta"):  # on which transformers' loading rests
            assert torch.arange(2).is_meta
        planned = assert_like_transformers(job, folders["qwen3"], text_samples(LENGTHS), 256)
        assert planned.last_pass["dhp/largest-group"] > 1
        assert_mistakes_stop_every_rank(job, planned)
        # No group holds the last entry, so it takes two passes.
        long = text_samples([20, 30, 9, 9, 9, 250, 260, 270])
        assert_like_transformers(job, folders["qwen3"], long, 128, divide_by="tokens")
        samples, inputs = vision_samples(folders["qwen3_vl"], manifest)
        budget = max(len(sample.tokens) for sample in samples) * 2
        assert_like_transformers(job, folders["qwen3_vl"], samples, budget, inputs, divide_by=2.5)
        assert_stock_models_are_like_megatrons(job)
        assert_loops_mistakes_are_refused(job, folders)
        assert_a_step_after_scoring_is_gathered(job)


def on_four_ranks(folders):
    dist.init_process_group("gloo")
    samples = text_samples(LENGTHS)
    with regrouped(tensor_model_parallel_size=2) as job:
        assert_like_transformers(job, folders["qwen3"], samples, 320)
    with regrouped(pipeline_model_parallel_size=2, virtual_pipeline_model_parallel_size=2) as job:
        assert_like_transformers(job, folders["qwen3"], samples, 320)
    sizes = dict(tensor_model_parallel_size=2, pipeline_model_parallel_size=2, expert_model_parallel_size=2)
    with regrouped(**sizes, expert_tensor_parallel_size=1) as job:
        assert_like_transformers(job, folders["qwen3_moe"], samples, 640)
    with regrouped(expert_model_parallel_size=2) as job:
        assert_like_transformers(job, folders["qwen3_5_moe"], samples, 320)


def run_examples(folder):
    """The page's loss before and after its step."""
    root, page = Path(__file__).parents[2], {}
    dist.init_process_group("gloo")
    code = re.search(r"```python\n(.*?)```", (root / "docs/api.md").read_text(), re.DOTALL)[1]
    exec(re.sub(r"HuggingFaceTB/[\w-]+", str(folder), code), page)
    sys.argv = ["grpo.py", "--model", str(folder), "--steps", "12", "--lr", "5e-3"]
    runpy.run_path(str(root / "scripts/examples/grpo.py"), run_name="__main__")
    return page["before"], sum(page["loss"](pair).item() for pair in page["after"])


def scoring_peaks(shapes):
    """Counted bytes of a pass without gradients, over what its plan allows for. Other members are echoes."""
    from megatron_dhp.mcore.token_values import ValueRequest, asking_for
    from megatron_dhp.planner.forward_only import forward_only_activations
    from megatron_dhp.tools.verify.stand_ins import cut_off_pool
    from tests.engine import peaks
    from tests.mcore import small_models

    small_models.join()
    ratios = {}
    for (name, (shape, settings)), (degree, a2a) in product(shapes.items(), [(1, 1), (3, 1), (4, 2)]):
        shape, rows = replace(shape, fused_layers=False, fused_activation=False), 256
        model, pool = peaks._gpt(shape, settings).eval(), cut_off_pool(0, degree, torch.device("cpu"))
        small_models.micro_batch(pool, model, np.ones(2), tuple(range(degree)))  # for the kernel's trial
        with torch.no_grad(), peaks.Tally(np.inf) as tally:
            batch = small_models.micro_batch(pool, model, np.ones(rows * degree), tuple(range(degree)), a2a=a2a)
            request = ValueRequest(torch.arange(rows), batch.labels[0], torch.ones(rows), shape.vocab, True, False)
            with asking_for(request):
                assert small_models.forward(model, batch).shape == (2, rows)
        activations = forward_only_activations(replace(shape, trainable=False))
        ratios[name, degree] = tally.peak / (activations.reserve_bytes + rows * activations.bytes_per_token)
    return ratios
