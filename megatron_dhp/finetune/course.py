"""What a fine-tune adds to Megatron's loop, in the order in which it happens. Most methods are hooks' wrappers."""

import argparse
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from megatron.core.optimizer import MegatronOptimizer
from megatron.training import checkpointing, print_rank_0, training
from torch import Tensor

from megatron_dhp.config.fine_tuning import DEFAULT_BETA
from megatron_dhp.data.corpus import Corpus
from megatron_dhp.data.marked import first_sample_lines
from megatron_dhp.engine.console import is_last_rank
from megatron_dhp.engine.model import ModelChunk
from megatron_dhp.engine.scoring import scoring_planner
from megatron_dhp.engine.step import Engine
from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.checkpoints import Checkpoints
from megatron_dhp.finetune.console import ITERATION_LINES, Console
from megatron_dhp.finetune.header import header_lines
from megatron_dhp.finetune.job import FineTuning
from megatron_dhp.finetune.learning_rates import load_keeping_rates, refusing_other_rates
from megatron_dhp.finetune.objectives import Preference, supervised_step
from megatron_dhp.finetune.progress import Progress
from megatron_dhp.finetune.schedule import last_step
from megatron_dhp.finetune.streams import InEpochs, Passes
from megatron_dhp.hosts.megatron_lm.hooks import HOST
from megatron_dhp.hosts.megatron_lm.run import MegatronRun
from megatron_dhp.mcore import older_core
from megatron_dhp.mcore.patching import bind, temporarily
from megatron_dhp.models.export import export

_Evaluation = tuple[dict[str, Tensor] | None, object, bool]  # the means, on the last stage; and whether time ran out
_SHOWN = {"lm loss": "loss", "dpo loss": "loss", "margin": "margin", "accuracy": "accuracy"}


class Course:
    """The last rank has the loss, and speaks. Rank 0 keeps the checkpoints, and exports."""

    def __init__(self, args: argparse.Namespace, job: FineTuning, console: Console, *, shows_iterations: bool) -> None:
        """With `shows_iterations`, Megatron's line for each logged step takes the place of the progress."""
        self.job, self._args, self._console = job, args, console
        self._log = console.keep_log(args.save, next(iter(job.sources.values())).corpus.most_private_file())
        self._draws_progress = console.shows_progress and not shows_iterations
        if shows_iterations:
            console.let_through(ITERATION_LINES)
        self._preference = Preference(job.settings.dpo_beta or DEFAULT_BETA)
        self.forward_step = self._preference.step if job.reference else supervised_step
        self._step = job.loaded.step if job.loaded else 0
        self._latest = job.loaded.folder if job.loaded else None  # the checkpoint of the model as it is
        self._saved_step: int | None = None
        self._evaluated: dict[str, tuple[int, _Evaluation]] = {}
        self._split, self._is_best, self._has_begun = "valid", False, False
        self._progress: Progress | None = None
        self._checkpoints = self._open_checkpoints() if args.save and args.rank == 0 and not args.skip_train else None

    def load(self, original: Callable[..., object], *args: Any, **kwargs: Any) -> object:
        """Megatron takes a model that no checkpoint fills to be random."""
        start = f"the weights of {self._args.hf_model}" if self.job.stored else "random"

        def reworded(line: object, *rest: Any, **options: Any) -> None:
            print_rank_0(str(line).replace("start from random", f"start from {start}"), *rest, **options)

        with temporarily(checkpointing, print_rank_0=reworded), refusing_other_rates(self._args.load):
            return load_keeping_rates(original, *args, **kwargs)

    def train(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        call = bind(original, args, kwargs).arguments
        self._begin(call["model"], call["optimizer"])
        if self._draws_progress and is_last_rank() and self._step < last_step():
            self._progress = Progress(self._console, "step", self._step, last_step())
        try:
            return original(*args, **kwargs)
        finally:
            if self._progress:
                self._progress.close()

    def log_step(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        call, result = bind(original, args, kwargs).arguments, original(*args, **kwargs)
        self._step = call["iteration"]
        if self._progress and (record := _run().last_step):
            figures = partial(self._figures, call["loss_dict"], call["learning_rate"])
            self._progress.advance(self._step, record.step.sizes.total().tokens, figures)
        return result

    def report_evaluation(self, original: Callable[..., object], *args: object, **kwargs: object) -> object:
        call = bind(original, args, kwargs).arguments
        self._split, self._step = "test" if call["prefix"].endswith("test set") else "valid", call["iteration"]
        return original(*args, **kwargs)

    def evaluate(self, original: Callable[..., _Evaluation], *args: object, **kwargs: object) -> _Evaluation:
        """One pass over the split. Megatron asks for another after the last step, even if that step has had one."""
        call, split = bind(original, args, kwargs), self._split
        self._begin(call.arguments["model"], None)
        if split in self._evaluated and self._evaluated[split][0] == self._step:
            return self._evaluated[split][1]
        if isinstance(source := self.job.sources[split], Passes):
            source.rewind()
            call.arguments["eval_iters"] = source.batches
        means, _, was_cut_short = result = original(*call.args, **call.kwargs)
        if was_cut_short:
            return result
        self._evaluated[split] = self._step, result
        values = _run().communicators.gather({name: float(value) for name, value in (means or {}).items()})[-1]
        if split == "valid":
            self._is_best = (
                self._on_rank_0(lambda kept: kept.note_loss(self._step, next(iter(values.values())))) is True
            )
        name = "validation" if split == "valid" else split
        self._show(" | ".join([f"{name} after step {self._step}", *_worded(values)]))
        return result

    def end_step(self, original: Callable[..., bool], *args: object, **kwargs: object) -> bool:
        """Where checkpoints are chosen by their loss, the best step gets one whether or not one is due."""
        must_exit, is_best, self._is_best = original(*args, **kwargs), self._is_best, False
        is_saved = self._saved_step == self._step or self._step >= last_step()
        if is_best and self.job.settings.keep_checkpoints and not (is_saved or must_exit):
            training.save_checkpoint_and_time(**bind(original, args, kwargs).arguments)
        if self._checkpoints and self._checkpoints.is_saving:
            self._tidy()
        return must_exit

    def save(self, original: Callable[..., object], iteration: int, *args: object, **kwargs: object) -> None:
        is_lasting = not (kwargs.get("non_persistent_ckpt") or kwargs.get("release"))
        if self._checkpoints and is_lasting:
            self._checkpoints.begin_saving(iteration)
        self.job.save_checkpoint(original, iteration, *args, **kwargs)
        if is_lasting:
            self._saved_step = iteration
        if self._checkpoints and is_lasting:
            self._latest = self._checkpoints.folder_of(iteration)
            self._tidy()

    def finish(self) -> None:
        """Once the groups are gone, so that no rank waits for the export."""
        if self._checkpoints is None or self._latest is None:
            return
        self._tidy()
        self._console.show(f"checkpoint {self._latest}")
        if (best := self._checkpoints.best()) and best[0] != self._step:
            self._console.show(f"best       {self._checkpoints.folder_of(best[0])}, with validation loss {best[1]:.4f}")
        if output := self.job.settings.export_hf:
            try:
                export(self._latest, self._args.hf_model, Path(output).expanduser())
            except DHPError as error:
                raise DHPError(
                    f"{error}\nThe training is saved: run `megatron-dhp export` on {self._latest}."
                ) from None
            self._console.show(f"exported   {output}, for transformers' from_pretrained")

    def _open_checkpoints(self) -> Checkpoints:
        folder, loaded, validation = Path(self._args.save), self.job.loaded, None
        if isinstance(source := self.job.sources.get("valid"), Passes):
            beta = f" beta {self.job.settings.dpo_beta or DEFAULT_BETA}" if self.job.reference else ""
            validation = f"{len(source.rows)} of {source.fingerprint}{beta}"
        resumed = loaded.step if loaded and loaded.folder.parent.resolve() == folder.resolve() else 0
        return Checkpoints(folder, self.job.settings.keep_checkpoints, validation, resumed)

    def _begin(self, model: list[ModelChunk], optimizer: MegatronOptimizer | None) -> None:
        if self._has_begun:
            return
        self._has_begun, args, job = True, self._args, self.job
        self._step = older_core.train_state().iteration  # that of a non-persistent checkpoint shows only now
        engine = _run().engine_for(model, supervised_step, optimizer)  # calibration has no pairs
        self._show(*header_lines(args, job, engine, model, self._log, self._step))
        corpus = next(iter(job.sources.values())).corpus
        if args.rank == 0:
            first = int(corpus.order(0, 1, args.seed)[0])
            print_rank_0("\n".join(f"> {line}" for line in first_sample_lines(corpus, first)))
        for source in job.sources.values():
            if isinstance(source, Passes):
                source.plan_with(scoring_planner(engine))
        self._score_reference(engine, model)

    def _score_reference(self, engine: Engine, model: list[ModelChunk]) -> None:
        if (reference := self.job.reference) is None:
            return

        def expect(corpus: Corpus, samples: np.ndarray) -> None:
            self._preference.expect(reference.of(corpus, samples))

        if self._step:
            reference.resume()
        place, batch = self._place(), self._args.global_batch_size
        to_train = range(place, place + (last_step() - self._step + bool(self._args.train_samples)) * batch, batch)
        reference.complete(engine, model, self.job.sources, to_train, self._console)
        for source in self.job.sources.values():
            source.watcher = partial(expect, source.corpus)

    def _place(self) -> int:
        """In the training stream."""
        return older_core.train_state().consumed_train_samples - self.job.origin.data_start

    def _figures(self, means: Mapping[str, Tensor], rate: float | None) -> list[str]:
        corpus = self.job.sources["train"].corpus
        epoch = self._place() / (corpus.batches * corpus.batch if isinstance(corpus, InEpochs) else corpus.rows)
        return [f"epoch {epoch:.2f}", *_worded(means), *([] if rate is None else [f"lr {rate:.2e}"])]

    def _on_rank_0(self, act: Callable[[Checkpoints], Any]) -> Any:
        job = _run().communicators
        return job.gather(job.together(lambda: self._checkpoints and act(self._checkpoints)))[0]

    def _tidy(self) -> None:
        for warning in self._checkpoints.tidy() if self._checkpoints else ():
            self._console.show(warning)

    def _show(self, *lines: str) -> None:
        if is_last_rank():
            self._console.show(*lines)


def _run() -> MegatronRun:
    if HOST.run is None:
        raise RuntimeError("Megatron's loop runs without DHP's groups")
    return HOST.run


def _worded(means: Mapping[str, Tensor] | Mapping[str, float]) -> list[str]:
    return [
        f"{word} {float(means[name]):.{2 if word == 'accuracy' else 4}f}"
        for name, word in _SHOWN.items()
        if name in means
    ]
