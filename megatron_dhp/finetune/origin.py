"""Checks a run against the one that it resumes, and leaves the same facts beside its own checkpoints."""

import argparse
from dataclasses import replace
from pathlib import Path

from megatron.training.checkpointing import checkpoint_exists

from megatron_dhp.data.settings import DataSettings
from megatron_dhp.errors import DHPError
from megatron_dhp.models.adapter import LoRA
from megatron_dhp.models.description import ModelDescription
from megatron_dhp.models.origin import Origin


def refuse_another_model(args: argparse.Namespace, description: ModelDescription, lora: LoRA | None) -> None:
    for flag, folder in (("--load", args.load), ("--pretrained-checkpoint", args.pretrained_checkpoint)):
        if not folder or not checkpoint_exists(folder):
            continue
        earlier = Origin.load(Path(folder))
        for name, value in description.megatron_arguments().items():
            if earlier and earlier.dimensions.get(name, value) != value:
                raise DHPError(
                    f"{flag} {folder} started from {earlier.hf_model}, with {name} {earlier.dimensions[name]}, but "
                    f"{args.hf_model} gives {value}: name that model, with the flags of that run."
                )
        if difference := _other_adapters(earlier, lora, args.hf_model):
            raise DHPError(f"{flag} {folder} {difference}.")


def _other_adapters(earlier: Origin | None, lora: LoRA | None, model: str) -> str | None:
    """A checkpoint of adapters means something only on its own base, and with its own settings."""
    start_anew = "write it out with `megatron-dhp export`, and start a new run with that as --hf-model"
    if earlier is None or earlier.lora is None:
        remedy = f"drop --lora-rank, or {start_anew}"
        return f"is not of a LoRA run, by its megatron_dhp.json: {remedy}" if lora else None
    if lora is None or replace(lora, base=earlier.lora.base) != earlier.lora:
        own = lora.flags() if lora else "no LoRA"
        return (
            f"was trained with {earlier.lora.flags()}, and this run has {own}: give that run's flags, or {start_anew}"
        )
    if lora.base != earlier.lora.base:
        return f"holds adapters for the weights that {earlier.hf_model} had, and {model} has others: name that model"
    return None


def _counting(epoch_batch: int | None) -> str:
    return (
        f"--epochs in batches of {epoch_batch}" if epoch_batch else "a count of steps or samples in place of --epochs"
    )


class RunOrigin:
    """Made before any group exists, so that a resume on other data stops at once. `data` is their fingerprint."""

    def __init__(
        self,
        args: argparse.Namespace,
        description: ModelDescription,
        data: str | None,
        lora: LoRA | None = None,
        *,
        epoch_batch: int | None = None,
        own_rates: dict[str, float] | None = None,
        objective: str = "sft",
        resumed_step: int = 0,
    ) -> None:
        model = str(Path(args.hf_model).resolve()) if Path(args.hf_model).is_dir() else args.hf_model
        self._own = Origin(model, data, description.megatron_arguments(), args.seed, lora=lora, objective=objective)
        self._own = replace(self._own, epoch_batch=epoch_batch, own_rates=own_rates or {})
        self._own = replace(self._own, sampling=DataSettings.from_arguments(args).sampling())
        self._resumed_step = resumed_step
        self._load, self._may_restart = args.load, args.restart_data
        trains = not args.skip_train and not args.dhp_calibrate_only
        self._folder = args.save if trains and args.rank == 0 else None
        resumes = trains and args.load and checkpoint_exists(args.load) and not args.finetune
        self._earlier = Origin.load(Path(args.load)) if resumes else None
        self._is_other_data = self._has_begun = False
        if self._earlier and self._earlier.seed not in (None, args.seed):
            self._restart(f"--seed {self._earlier.seed}, and this run has {args.seed}")
        if self._earlier and self._earlier.data not in (None, data):
            self._restart("other data: the rows, their weights, --split or the sampling of media differ")
        if self._earlier and self._earlier.epoch_batch != epoch_batch:
            self._restart(f"{_counting(self._earlier.epoch_batch)}, and this run has {_counting(epoch_batch)}")
        if self._earlier and self._earlier.own_rates != self._own.own_rates and not args.no_load_optim:
            flags = " ".join(f"--{part}-lr {rate:g}" for part, rate in self._earlier.own_rates.items())
            raise DHPError(
                f"--load {self._load} was trained with {flags or 'neither --encoder-lr nor --projector-lr'}, which its "
                "optimizer's state holds: resume with the same, or start a new run from it as --pretrained-checkpoint."
            )

    @property
    def data_step(self) -> int:
        """The count of steps at which this run's data began."""
        if self._earlier is None:
            return 0
        return self._resumed_step if self._is_other_data else min(self._earlier.data_step, self._resumed_step)

    @property
    def data_start(self) -> int:
        """Likewise in samples, once the run has begun."""
        return self._own.data_start

    def begin(self, consumed_samples: int) -> int:
        """The count of samples at which this run's data began, given how many the loaded checkpoint has counted."""
        if self._earlier and self._earlier.data_start > consumed_samples:
            self._restart("other data up to the step that this run resumes")
        start = consumed_samples if self._is_other_data else self._earlier.data_start if self._earlier else 0
        self._own, self._has_begun = replace(self._own, data_start=start, data_step=self.data_step), True
        if self._folder and not checkpoint_exists(self._folder):
            self.save()  # shows at once that the folder can be written
        return start

    def save(self) -> None:
        """Call it with each checkpoint. Until the run's first, the note must go on describing those that are there."""
        if self._folder and self._has_begun:
            self._own.save(Path(self._folder))

    def _restart(self, difference: str) -> None:
        if not self._may_restart:
            raise DHPError(
                f"--load {self._load} was trained with {difference}, so samples would be repeated or missed. Resume "
                "with that run's data and flags, or add --restart-data to start these data from their beginning."
            )
        self._is_other_data = True
