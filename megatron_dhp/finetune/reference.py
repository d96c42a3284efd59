"""DPO's reference: the starting model's log-probability of each answer, scored once and kept with the checkpoints."""

import argparse
import contextlib
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save
from torch import Tensor

from megatron_dhp.config.fine_tuning import CHANGING_BATCH
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.engine.calibration.restore import restoring_state
from megatron_dhp.engine.console import is_last_rank, say
from megatron_dhp.engine.faults import MaskedSamples
from megatron_dhp.engine.model import ModelChunk, describe_model, language_model_of
from megatron_dhp.engine.scoring import scoring_planner
from megatron_dhp.engine.step import Engine
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.console import Console
from megatron_dhp.finetune.datasets import reading_options
from megatron_dhp.finetune.objectives import Loss, LossFunction, sums_by_sample, token_losses
from megatron_dhp.finetune.progress import Progress
from megatron_dhp.finetune.saved_split import LoadedCheckpoint
from megatron_dhp.finetune.streams import Passes, WatchedSteps
from megatron_dhp.mcore.device_batch import DeviceBatch, require_batch
from megatron_dhp.models.lora import reset_to_base
from megatron_dhp.models.origin import Origin
from megatron_dhp.models.sources import StoredWeights
from megatron_dhp.outputs import OWN_FILE, write_output

_FILE, _VERSION = "dhp_reference.safetensors", "1"
_UNSCORED, _UNREADABLE = np.nan, np.inf  # the second for samples whose media were broken
_START_ANEW = "start a new run, with another --save and --load, and this checkpoint as --pretrained-checkpoint"


class Reference:
    """A table for each corpus, by its fingerprint. Made before any group exists, so that a wrong resume stops at once.

    A start in Hugging Face's files can be read again, so only the pairs that the run will use are scored, and a resumed
    run scores those that it adds. Any other start is gone after the first step, so all pairs are scored before that.
    """

    def __init__(self, args: argparse.Namespace, stored: StoredWeights | None, loaded: LoadedCheckpoint | None) -> None:
        self._args, self._stored = args, stored
        self._resumes = False
        self._tables: dict[str, np.ndarray] = {}
        self._start = ""  # the fingerprint of the starting weights, if those are Hugging Face's
        if loaded is not None and loaded.resumes:
            self.resume()
        elif stored is not None and loaded is None:
            self._start = stored.fingerprint()

    def resume(self) -> None:
        """The model has been trained, so the reference is that of --load."""
        if not self._resumes:
            self._resumes = True
            self._load(Path(self._args.load))

    def of(self, corpus: Corpus, samples: np.ndarray) -> np.ndarray:
        """float32: infinite where the sample could not be read."""
        values = self._tables[corpus.fingerprint][samples]
        if np.isnan(values).any():
            raise RuntimeError("a step has pairs that the reference has not scored")
        return values

    def complete(
        self,
        engine: Engine,
        model: list[ModelChunk],
        sources: Mapping[str, WatchedSteps],
        to_train: range,
        console: Console,
    ) -> None:
        """Scores what the sources will need. `to_train` has the place in the training stream of each step to come."""
        corpora = {source.corpus.fingerprint: source.corpus for source in sources.values()}
        wanted = {key: np.zeros(corpus.rows, bool) for key, corpus in corpora.items()}
        for source in sources.values():
            wanted[source.corpus.fingerprint][self._pairs_used(source, to_train)] = True
        for key, corpus in corpora.items():
            self._tables.setdefault(key, np.full(len(corpus), _UNSCORED, np.float32))
        can_score = not self._resumes or self._has_its_start(wanted)
        lacks = (lambda table: ~np.isfinite(table)) if can_score else np.isnan
        missing = {key: np.flatnonzero(wanted[key] & _either(lacks(self._tables[key]))) for key in corpora}
        if count := sum(map(len, missing.values())):
            if not can_score:
                raise DHPError(self._why_it_cannot_score(count))
            with restoring_state(model, engine.communicators.device), self._starting_weights(model), torch.no_grad():
                for key, pairs in missing.items():
                    self._score(engine, model, corpora[key], pairs, console)
        if unread := sum(int((wanted[key] & _either(np.isinf(self._tables[key]))).sum()) for key in corpora):
            say(f"warning: {unread:,} pair(s) have no loss, as their media were broken when the reference was scored")
        engine.communicators.together(self._save)

    def _pairs_used(self, source: WatchedSteps, to_train: range) -> np.ndarray:
        args, corpus = self._args, source.corpus
        if isinstance(source, Passes):
            return source.rows if self._start or self._resumes else np.arange(corpus.rows)
        is_foreseen = not any(getattr(args, name, None) for name in CHANGING_BATCH)
        if args.skip_train:
            to_train = range(0)
        elif not (self._start and is_foreseen) or len(to_train) * to_train.step >= corpus.rows:
            return np.arange(corpus.rows)
        batches = [corpus.order(place, to_train.step, args.seed)[::2] // 2 for place in to_train]
        return np.concatenate([np.zeros(0, np.int64), *batches])

    def _has_its_start(self, wanted: Mapping[str, np.ndarray]) -> bool:
        """Whether --hf-model still has the weights that the run began with. They are read only if they are needed."""
        if all(np.isfinite(self._tables[key].reshape(-1, 2)[pairs]).all() for key, pairs in wanted.items()):
            return True
        return self._stored is not None and bool(self._start) and self._stored.fingerprint() == self._start

    def _why_it_cannot_score(self, pairs: int) -> str:
        lacking = f"--load {self._args.load} has no reference for {pairs:,} pair(s) of this run"
        if self._start:
            return (
                f"{lacking}, and --hf-model {self._args.hf_model} has not the weights it began with: name that model."
            )
        return f"{lacking}, and the weights that it began with are gone: give that run's data, or {_START_ANEW}."

    @contextlib.contextmanager
    def _starting_weights(self, model: list[ModelChunk]) -> Iterator[None]:
        """A resumed run's own weights wait on the host meanwhile. Under LoRA the frozen ones are those of the start."""
        if not self._resumes or self._stored is None:
            yield
            return
        own = [each for chunk in model for each in chunk.parameters() if each.requires_grad or not self._args.lora_rank]
        kept = [parameter.detach().to("cpu", copy=True) for parameter in own]
        for chunk in model:
            reset_to_base(language_model_of(chunk), self._stored)
        yield
        for parameter, values in zip(own, kept, strict=True):
            parameter.data.copy_(values)

    def _score(
        self, engine: Engine, model: list[ModelChunk], corpus: Corpus, pairs: np.ndarray, console: Console
    ) -> None:
        if not len(pairs):
            return
        args, table = self._args, self._tables[corpus.fingerprint]
        source = Passes(corpus, pairs, args.global_batch_size, **reading_options(args))
        source.open(scoring_planner(engine))
        scorer, schedule = (
            replace(engine, sources={"reference": source}, masked=MaskedSamples()),
            describe_model(model, _scoring_step, None).schedule(),
        )
        call = {"model": model, "seq_length": args.seq_length, "micro_batch_size": 1, "forward_only": True}
        speaks_for_tp = language_model_of(model[0]).pg_collection.tp.rank() == 0
        progress = Progress(console, "reference", 0, source.batches) if is_last_rank() else None
        for chunk in model:
            chunk.eval()
        with contextlib.closing(source):
            for number in range(source.batches):
                samples = source.corpus.order(number * args.global_batch_size, args.global_batch_size, args.seed)
                sums = torch.zeros(len(samples), device=engine.communicators.device)
                step = partial(_scoring_step, sums)
                _, record = scorer.run_step(schedule, "reference", 0, 0, forward_step_func=step, **call)
                sums *= speaks_for_tp
                dist.all_reduce(sums)
                table[samples] = sums.cpu().numpy()
                if len(faulty := samples[~np.isfinite(table[samples])]):
                    raise DHPError(
                        f"the starting model's log-probability of {corpus.name(int(faulty[0]))} is NaN or infinite: "
                        "check its weights, or use bf16."
                    )
                table[samples[list(record.step.broken)]] = _UNREADABLE
                if progress:
                    progress.advance(number + 1, record.step.sizes.total().tokens)

    def _load(self, folder: Path) -> None:
        path, earlier = folder / _FILE, Origin.load(folder)
        if earlier is None or earlier.objective != "dpo":
            raise DHPError(f"--load {folder} is not of a DPO run, so it has no reference: {_START_ANEW}.")
        try:
            with safe_open(path, "np") as file:
                notes = file.metadata() or {}
                self._tables = {key: np.array(file.get_tensor(key)) for key in file.keys()}  # noqa: SIM118
        except (OSError, SafetensorError) as error:
            raise DHPError(
                f"cannot read the run's reference, {path} ({error}): restore it, or {_START_ANEW}."
            ) from None
        if notes.get("version") != _VERSION:
            raise DHPError(f"{path} is not of version {_VERSION}: upgrade megatron-dhp.")
        self._start = notes.get("start", "")

    def _save(self) -> None:
        if self._args.save and not self._args.skip_train and self._args.rank == 0:
            with write_output(Path(self._args.save, _FILE), OWN_FILE, "wb") as file:
                file.write(save(self._tables, {"version": _VERSION, "start": self._start}))


def _either(of_samples: np.ndarray) -> np.ndarray:
    return of_samples.reshape(-1, 2).any(axis=1)


def _scoring_step(sums: Tensor, batches: object, model: ModelChunk) -> tuple[Tensor, LossFunction]:
    batch = require_batch()
    return token_losses(model, batch), partial(_add_scores, sums, batch)


def _add_scores(sums: Tensor, batch: DeviceBatch, losses: Tensor) -> Loss:
    sums += sums_by_sample(batch, losses, len(sums))[0]
    return losses.new_zeros(()), losses.new_zeros((), dtype=torch.int), {}
