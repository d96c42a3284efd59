"""For those who add a family: one step of real training on CPU ranks, against transformers alone."""

import json
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from megatron_dhp.errors import DHPError
from megatron_dhp.files import FilePath, read_lines
from megatron_dhp.local_ranks import scratch_folder, train_locally
from megatron_dhp.models.description import ModelDescription

_TOLERANCE = 1e-4
_UNSUPERVISED = -100
# A question, its answer, and the height and width of each picture that goes before it.
_EXAMPLES: Sequence[tuple[str, str, list[tuple[int, int]]]] = (
    ("Which way does the red ball move?", "It moves to the left, and then it falls.", []),
    ("What is this?", "A wide picture of noise.", [(90, 161)]),
    ("And these two?", "A tall one and a square one.", [(203, 120), (64, 64)]),
)


class StepFigures(NamedTuple):
    tokens: list[int]  # of each sample, from the shortest to the longest
    loss: float
    grad_norm: float


def check_parity(model: FilePath, ranks: int = 2, flags: Sequence[str] = ()) -> StepFigures:
    """Raise `DHPError` unless a step in fp32 has the lengths, loss and gradient norm that transformers gives.

    Each sample is split over all `ranks`, or over those that TP and PP among the `flags` leave as a group.
    """
    description = ModelDescription.load(model)
    with scratch_folder("parity") as folder:
        examples = [
            (question, answer, [_noise(folder, size) for size in sizes if description.encoder])
            for question, answer, sizes in _EXAMPLES
        ]
        expected = _in_transformers(str(model), examples, sees=description.encoder is not None)
        found = _in_megatron(str(model), examples, folder, ranks, flags)
    if found.tokens != expected.tokens:
        raise DHPError(
            f"the samples have {found.tokens} tokens, but {expected.tokens} in transformers: correct the processor of "
            f"the family {description.family.name}"
        )
    for name in ("loss", "grad_norm"):
        ours, theirs = getattr(found, name), getattr(expected, name)
        if not math.isclose(ours, theirs, rel_tol=_TOLERANCE):
            raise DHPError(
                f"the first {name} is {ours:.6f}, but {theirs:.6f} in transformers: the family "
                f"{description.family.name} has other tokens, pixels or features, or a decoder unlike Llama's"
            )
    return found


_Example = tuple[str, str, list[str]]


def _noise(folder: Path, size: tuple[int, int]) -> str:
    from PIL import Image

    path = folder / "{}x{}.png".format(*size)
    Image.fromarray(np.random.default_rng(size).integers(256, size=(*size, 3), dtype=np.uint8)).save(path)
    return str(path)


def _in_megatron(model: str, examples: list[_Example], folder: Path, ranks: int, flags: Sequence[str]) -> StepFigures:
    manifest, log = folder / "train.jsonl", folder / "steps.jsonl"
    with manifest.open("w") as file:
        for question, answer, images in examples:
            turns = _turns("<image>" * len(images) + question, answer)
            print(json.dumps({"messages": turns, **({"images": images} if images else {})}), file=file)
    sizes = (
        int(flags[flags.index(flag) + 1]) if flag in flags else 1
        for flag in ("--tensor-model-parallel-size", "--pipeline-model-parallel-size")
    )
    ours = [
        *("--dhp", "--dhp-cpu", "--dhp-solver", "static", "--dhp-static-degree", max(1, ranks // math.prod(sizes))),
        *("--hf-model", model, "--data-path", manifest, "--index-cache", folder / "index", "--dhp-step-log", log),
        *("--global-batch-size", len(examples), "--train-iters", 1, "--lr", 0, "--moe-aux-loss-coeff", 0),
    ]
    train_locally([*map(str, ours), *flags], ranks, folder / "output.txt")
    step = json.loads(next(read_lines(log)))
    return StepFigures(sorted(size[0] for size in step["sizes"]), step["loss"], step["grad_norm"])


def _in_transformers(source: str, examples: list[_Example], *, sees: bool) -> StepFigures:
    from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoProcessor, AutoTokenizer

    processor = (AutoProcessor if sees else AutoTokenizer).from_pretrained(source)
    model = (AutoModelForImageTextToText if sees else AutoModelForCausalLM).from_pretrained(source, dtype=torch.float32)
    model.config.get_text_config().output_router_logits = False  # no balance loss, which it would weigh by the batch
    batch, loss = [_labelled(processor, *example) for example in examples], 0.0
    targets = sum(int((inputs["labels"] != _UNSUPERVISED).sum()) for inputs in batch)
    for inputs in batch:
        share = model.train()(**inputs, num_items_in_batch=targets).loss
        share.backward()
        loss += share.item()
    norms = [parameter.grad.norm(dtype=torch.float64) for parameter in model.parameters() if parameter.grad is not None]
    return StepFigures(sorted(inputs["labels"].numel() for inputs in batch), loss, torch.stack(norms).norm().item())


def _labelled(processor: Any, question: str, answer: str, images: list[str]) -> dict[str, torch.Tensor]:
    """Supervised is what follows the generation prompt, up to the last token that is not white space."""
    from PIL import Image

    tokenizer = getattr(processor, "tokenizer", processor)
    if tokenizer is processor:
        turns = _turns(question, answer)
    else:
        pictures = [{"type": "image", "image": Image.open(path).convert("RGB")} for path in images]
        turns = _turns([*pictures, {"type": "text", "text": question}], [{"type": "text", "text": answer}])
    options = {"tokenize": True, "return_dict": True, "return_tensors": "pt"}
    inputs = processor.apply_chat_template(turns, **options)
    prompt = processor.apply_chat_template(turns[:1], add_generation_prompt=True, **options)["input_ids"]
    labels = inputs["input_ids"].clone()
    end = max(place for place, token in enumerate(labels[0].tolist()) if tokenizer.decode([token]).strip())
    labels[:, : prompt.shape[1]] = labels[:, end + 1 :] = _UNSUPERVISED
    return {**inputs, "labels": labels}


def _turns(question: object, answer: object) -> list[dict[str, object]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]
