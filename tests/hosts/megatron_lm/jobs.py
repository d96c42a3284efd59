"""Runs a script on forked ranks, through the launcher or without the plugin, and records what Megatron logs."""

import inspect
import json
import multiprocessing
import runpy
import sys
from dataclasses import dataclass, field
from pathlib import Path

import pytest

from tests import ranks

GPT = Path(__file__).with_name("pretrain_gpt.py")
COMMON = """
    --num-layers 4 --hidden-size 32 --num-attention-heads 4 --group-query-attention --num-query-groups 2
    --seq-length 96 --max-position-embeddings 96 --position-embedding-type rope --normalization RMSNorm --swiglu
    --ffn-hidden-size 32 --disable-bias-linear --attention-dropout 0 --hidden-dropout 0 --init-method-std 0.2
    --tokenizer-type NullTokenizer --vocab-size 63 --make-vocab-size-divisible-by 32 --calculate-per-token-loss
    --micro-batch-size 1 --lr 3e-3 --lr-decay-style constant --adam-eps 1e-5 --log-interval 1 --num-workers 0
    --eval-iters 0 --eval-interval 100 --distributed-timeout-minutes 1
"""
SFT = "--sft --no-create-attention-mask-in-dataloader"


@dataclass
class Record:
    steps: dict = field(default_factory=dict)  # by number: the loss, the gradient norm (or 0) and the loss scale
    evaluations: list = field(default_factory=list)
    seen: object = None  # what the observer returned
    plans: list = field(default_factory=list)
    output: str = ""

    def degrees(self):
        return {len(group["ranks"]) for step in self.plans for batch in step["micro_batches"] for group in batch}


def _record_logs():
    from megatron.training import training

    record, log, evaluate = Record(), training.training_log, training.evaluate

    def spy_on_log(*args, **kwargs):
        given = inspect.signature(log).bind(*args, **kwargs).arguments
        values = given["loss_dict"].get("lm loss"), given["grad_norm"], given["loss_scale"]
        record.steps[given["iteration"]] = tuple(float(value or 0) for value in values)
        return log(*args, **kwargs)

    def spy_on_evaluation(*args, **kwargs):
        result = evaluate(*args, **kwargs)
        record.evaluations += [float(loss) for loss in result[0].values()]
        return result

    spy_on_log.__wrapped__ = log
    training.training_log, training.evaluate = spy_on_log, spy_on_evaluation
    return record


def _on_cpu_without_the_plugin():
    from megatron.training import arguments

    from megatron_dhp.mcore import cpu
    from megatron_dhp.mcore.patching import Hook, Patches

    def validate(original, args, *rest):
        vars(args).update(cpu.ARGUMENTS)
        return original(args, *rest)

    cpu.enable()
    Patches("Megatron").apply([Hook(f"{arguments.__name__}:validate_args", validate, "sets the CPU's flags")])


def rank_main(way, script, flags, observer):
    multiprocessing.set_start_method("fork", force=True)  # for data workers, as under torchrun
    record = _record_logs()
    record.seen = observer() if observer else None
    try:
        _start(way, str(script), flags)
    except SystemExit as end:  # Megatron exits at --exit-interval, and after saving at a change of batch size
        if end.code:
            raise
    finally:  # a forked rank skips the exit handlers that would end these
        for child in multiprocessing.active_children():
            child.kill()
    return record


def _start(way, script, flags):
    if way == "launch":
        sys.argv = ["launch", script, *flags]
        runpy.run_module("megatron_dhp.launch", run_name="__main__")
    if way == "plain":
        _on_cpu_without_the_plugin()
    sys.argv = [script, *flags]
    runpy.run_path(script, run_name="__main__")


def attempt(count, flags, *, way="launch", script=GPT, observer=None):
    return ranks.launch(rank_main, count, way, script, f"{COMMON} {flags}".split(), observer, timeout=150, grace=10)


def train(count, flags, log=None, **how):
    """The last rank's record, with every rank's output and observations. With a `log`, DHP is on."""
    outcomes = attempt(count, f"{flags} --dhp --dhp-cpu --dhp-step-log {log}" if log else flags, **how)
    failures = [f"--- rank {r}\n{o.output[-1200:]}\n{o.error}" for r, o in enumerate(outcomes) if o.error]
    assert not failures, "\n".join(failures)
    record = outcomes[-1].value
    record.seen, record.output = [o.value.seen for o in outcomes], "\n".join(o.output for o in outcomes)
    record.plans = [json.loads(line) for line in log.read_text().splitlines()] if log else []
    return record


def baseline(flags, **how):
    return train(1, flags, way="plain", **how)


def from_step(folder, step):
    return f"--load {folder} --ckpt-step {step} --no-load-rng"


def assert_same_steps(run, reference, numbers, tolerance=1e-4):
    assert list(run.steps) == list(numbers)
    for number in numbers:
        assert run.steps[number] == pytest.approx(reference.steps[number], rel=tolerance), f"step {number}"
