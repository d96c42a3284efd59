"""What shared prefixes save in pretrain_vlm.py, on one CPU rank. All figures are measured.

    python benchmarks/prefixes.py --rounds 5

A small Qwen3-VL trains on answers about videos: by DPO on pairs, and by cross entropy on groups of 8. Matrix FLOPs
are those of a job of one step, with DPO's pass for its reference. Times are those of forward and backward in the steps
after the first, from jobs that take turns, on one thread: the median, and the least and most of the rounds.
"""

import argparse
import json
import multiprocessing
import os
import statistics
import sys
import tempfile
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.flop_counter import flop_registry

from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.corpus_steps import CorpusSteps
from megatron_dhp.demo.clips import write_demo_data
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.finetune.training import pretrain
from megatron_dhp.local_ranks import reserved_port

_DECODER = dict(num_hidden_layers=12, hidden_size=64, intermediate_size=192, num_key_value_heads=2, vocab_size=2048)
_PROMPTS = 2  # in a step
_CASES = {"pairs": 2, "groups of 8": 8}  # answers to a prompt
_FORK = multiprocessing.get_context("fork")


class Result(NamedTuple):
    flops: float
    frames: int
    steps: list[dict[str, Any]]


class MatrixFlops(TorchDispatchMode):
    """Counts products and convolutions, and not attention."""

    total = 0

    def __torch_dispatch__(self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None) -> object:
        result = func(*args, **kwargs or {})
        operation = torch.ops.aten.addmm if func.overloadpacket is torch.ops.aten.addmm_ else func.overloadpacket
        if operation in flop_registry and "attention" not in func.__name__:
            self.total += flop_registry[operation](*args, **kwargs or {}, out_val=result)
        return result


def write_inputs(folder: Path, seconds: float) -> None:
    config_file = write_tiny_model(folder / "model") / "config.json"
    config = json.loads(config_file.read_text())
    config["text_config"].update(_DECODER)
    config_file.write_text(json.dumps(config))
    write_demo_data(folder, _PROMPTS, mix=[("video", seconds, seconds)], clip_sizes=[(128, 128)])
    for answers in _CASES.values():
        rows = []
        for clip in sorted(folder.glob("media/*.mp4")):
            said = [f"{number}: a shape moves on and on, over a plain ground." for number in range(answers)]
            for answer in said[:1] if answers == 2 else said:
                turns = [{"role": "user", "content": "<video>What is this?"}, {"role": "assistant", "content": answer}]
                rejected = {"rejected_response": said[1]} if answers == 2 else {}
                rows.append({"messages": turns, "videos": [str(clip)], **rejected})
        (folder / f"{answers}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


def run_job(folder: Path, answers: int, sharing: str, steps: int, *, counted: bool) -> Result:
    log, output = folder / "steps.jsonl", folder / "output.txt"
    batch = ["--objective", "dpo", "--global-batch-size", _PROMPTS] if answers == 2 else []
    flags = [
        *("--dhp", "--dhp-cpu", "--dhp-share-prefixes", sharing, "--dhp-step-log", log, "--random-init"),
        *("--hf-model", folder / "model", "--data-path", folder / f"{answers}.jsonl", "--num-workers", 1),
        *(batch or ["--global-batch-size", _PROMPTS * answers]),
        *("--train-iters", steps, "--lr", 1e-4, "--seed", 1, "--dhp-max-tokens-per-rank", 8192),
    ]
    flops, frames = _FORK.Value("d"), _FORK.Value("q")
    with reserved_port() as port, output.open("w") as file:
        job = _FORK.Process(target=_train, args=(flags, port, file.fileno(), flops if counted else None, frames))
        job.start()
        job.join()
    if job.exitcode:
        sys.exit(output.read_text()[-4000:])
    return Result(flops.value, frames.value, [json.loads(line) for line in log.read_text().splitlines()])


def _train(flags: Sequence[object], port: int, output: int, flops: Any, frames: Any) -> None:
    os.dup2(output, 1)
    os.dup2(output, 2)
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), WORLD_SIZE="1", RANK="0", LOCAL_RANK="0")
    torch.set_num_threads(1)
    sys.argv = ["pretrain_vlm.py", *map(str, flags)]
    _count_frames_of_first_step(frames)
    with MatrixFlops() if flops is not None else nullcontext() as counter:
        pretrain()
    if counter is not None:
        flops.value = counter.total


def _count_frames_of_first_step(frames: Any) -> None:
    """Workers make steps ahead, so a whole job's count would depend on when it ends."""
    decode: Callable[..., list[np.ndarray]] = Corpus.decode
    make_step, decoded = CorpusSteps.make_step, []

    def noted(corpus: Corpus, index: int, wanted: Mapping[int, np.ndarray]) -> list[np.ndarray]:
        decoded.extend(wanted)
        return decode(corpus, index, wanted)

    def counted(*arguments: Any) -> Any:
        decoded.clear()
        step = make_step(*arguments)
        frames.value = frames.value or len(decoded)
        return step

    Corpus.decode, CorpusSteps.make_step = noted, counted  # type: ignore[method-assign, assignment]


def main(argv: Sequence[str]) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=int, default=5, metavar="N", help="timed jobs of each kind (default: 5)")
    parser.add_argument("--steps", type=int, default=3, metavar="N", help="timed in a job (default: 3)")
    parser.add_argument("--seconds", type=float, default=24, metavar="S", help="of a video (default: 24)")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1 or arguments.steps < 1:
        parser.error("--rounds and --steps must be 1 or more")
    print("| | Prompt | Matrix FLOPs, on over off | Frames decoded in a step, on and off | Time, on over off |")
    print("| --- | --- | --- | --- | --- |")
    with tempfile.TemporaryDirectory() as name:
        write_inputs(folder := Path(name), arguments.seconds)
        for case, answers in _CASES.items():
            on, off = (run_job(folder, answers, sharing, 1, counted=True) for sharing in ("on", "off"))
            ratios = []
            for number in range(arguments.rounds):
                seconds = {}
                for sharing in ("on", "off") if number % 2 else ("off", "on"):
                    steps = run_job(folder, answers, sharing, 1 + arguments.steps, counted=False).steps[1:]
                    seconds[sharing] = sum(step["schedule_seconds"] for step in steps)
                ratios.append(seconds["on"] / seconds["off"])
            prompt = min(1 - supervised / tokens for tokens, _, _, supervised in on.steps[0]["sizes"])
            spread = f"{statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f})"
            print(f"| {case} | {prompt:.0%} | {on.flops / off.flops:.3f} | {on.frames} and {off.frames} | {spread} |")
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
