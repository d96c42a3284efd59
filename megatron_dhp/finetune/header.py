"""What a run says before its first step: what it starts from, trains on, runs on and leaves behind."""

import argparse
import math
from pathlib import Path

import numpy as np

from megatron_dhp.config.fine_tuning import DEFAULT_BETA
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.engine.model import ModelChunk
from megatron_dhp.engine.step import Engine
from megatron_dhp.finetune.job import FineTuning
from megatron_dhp.finetune.learning_rates import own_rates
from megatron_dhp.finetune.schedule import last_step
from megatron_dhp.finetune.streams import InEpochs, Passes
from megatron_dhp.models.description import HEAD
from megatron_dhp.models.tower import VisionTower

_MOST_NOTES = 5


def header_lines(
    args: argparse.Namespace, job: FineTuning, engine: Engine, model: list[ModelChunk], log: Path | None, step: int
) -> list[str]:
    """Every rank calls it. The run goes on after `step`."""
    towers = [module for chunk in model for module in chunk.modules() if isinstance(module, VisionTower)]
    own = [(each.numel(), each.requires_grad) for tower in towers for each in tower.parameters()]
    in_tower = engine.communicators.largest([sum(n for n, _ in own), sum(n for n, learns in own if learns)])
    topics = [
        ("model", f"{args.hf_model}, {_weights(job, step)}"),
        *([] if args.skip_train else [("trains", _parameters(args, job, *in_tower))]),
        *_data(job),
        *([] if args.skip_train else [("schedule", _schedule(args, job))]),
        ("layout", _layout(args, job, engine)),
        *_results(args, job),
        *([("log", str(log))] if log else []),
    ]
    return [f"{topic:<11}{text}" for topic, text in topics]


def _weights(job: FineTuning, step: int) -> str:
    if step > (job.loaded.step if job.loaded else 0):
        return f"resumed from the non-persistent checkpoint of step {step}"
    base = "with its Hugging Face weights loaded" if job.stored else "with random weights (--random-init)"
    if job.loaded is None:
        return base
    how = "resumed from" if job.loaded.resumes else "with adapters from" if job.lora else "with the weights of"
    return f"{f'{base}, ' if job.lora else ''}{how} {job.loaded.folder}"


def _parameters(args: argparse.Namespace, job: FineTuning, in_tower: int, learning_in_tower: int) -> str:
    description, tuning = job.description, job.tuning
    total = sum(math.prod(shape) for name, shape in description.shapes.items() if name != HEAD or not description.tied)
    adapters = job.lora.weights(description) if job.lora else 0
    learning = learning_in_tower + adapters + (0 if tuning.freeze_language else total - in_tower)
    parts = {"encoder": tuning.freeze_encoder, "projector": tuning.freeze_projector} if description.encoder else {}
    frozen = [part for part, is_frozen in (parts | {"language model": tuning.freeze_language}).items() if is_frozen]
    text = f"{learning:,} of {total + adapters:,} parameters, in {str(args.params_dtype).removeprefix('torch.')}"
    text += f"; LoRA of rank {job.lora.rank}" if job.lora else ""
    return text + (f"; frozen: {', '.join(frozen)}" if frozen else "")


def _data(job: FineTuning) -> list[tuple[str, str]]:
    lines, notes = [], []
    for split, source in job.sources.items():
        corpus = source.corpus
        if isinstance(source, Passes):
            part = f"{len(source.rows):,} of " if len(source.rows) < corpus.rows else ""
            lines.append(("validation" if split == "valid" else split, f"{part}{corpus.rows:,} {_unit(corpus)}"))
        else:
            tokens = corpus.size_table(np.arange(len(corpus))).tokens
            lines.append(
                ("data", f"{corpus.rows:,} {_unit(corpus)}, {tokens.sum():,} tokens; longest {tokens.max():,}")
            )
        notes += [line.strip() for line in corpus.summary() if "(first: " in line or " shrunk " in line]
    notes = list(dict.fromkeys(notes))
    if len(notes) > _MOST_NOTES:
        notes[_MOST_NOTES:] = [f"and {len(notes) - _MOST_NOTES} more, in the log"]
    return [*lines, *(("note", note) for note in notes)]


def _schedule(args: argparse.Namespace, job: FineTuning) -> str:
    corpus = job.sources["train"].corpus
    text = f"{last_step():,} steps of {args.global_batch_size:,} {_unit(corpus)}"
    if isinstance(corpus, InEpochs):
        text = f"{args.epochs:g} epoch(s){', drawn by weight' if corpus.is_weighted else ''}: {text}"
    rates = "".join(f", {part} {rate:g}" for part, rate in own_rates(job.settings).items())
    text += f"; lr {args.lr:g}{rates}, {args.lr_decay_style}"
    return text + (f"; DPO with beta {job.settings.dpo_beta or DEFAULT_BETA:g}" if job.reference else "")


def _layout(args: argparse.Namespace, job: FineTuning, engine: Engine) -> str:
    sizes = {"TP": args.tensor_model_parallel_size, "PP": args.pipeline_model_parallel_size}
    split = "".join(f" x {name} {size}" for name, size in sizes.items() if size > 1)
    experts = f", EP {args.expert_model_parallel_size}" if args.expert_model_parallel_size > 1 else ""
    groups = "groups planned each step" if job.planned else f"static groups of {args.context_parallel_size} (no --dhp)"
    return (
        f"{args.world_size} {engine.communicators.device.type} rank(s): pool {engine.communicators.pool.size}{split}"
        f"{experts}; {groups}; attention kernel {engine.kernel.name}"
    )


def _results(args: argparse.Namespace, job: FineTuning) -> list[tuple[str, str]]:
    if args.skip_train:
        return []
    if not args.save:
        return [("warning", "there is no --save, so what this run trains will be thrown away")]
    text = f"checkpoints in {args.save}"
    if keep := job.settings.keep_checkpoints:
        text += f" (the latest {keep}{' and the best' if 'valid' in job.sources else ''})"
    return [("results", text + (f"; the model in {job.settings.export_hf}" if job.settings.export_hf else ""))]


def _unit(corpus: Corpus) -> str:
    return "pairs" if corpus.pairs else "samples"
