"""A micro-batch on the device, as a forward step gets it."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import cached_property
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state
from torch import Tensor

from megatron_dhp.batch.packing import MicroBatch
from megatron_dhp.batch.sequences import Sequences
from megatron_dhp.batch.shifting import ShiftRoute, route_shift
from megatron_dhp.mcore.attention import PackSequences, planned_pack
from megatron_dhp.mcore.patching import temporarily
from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import BlockKernel

_running: ContextVar["DeviceBatch | None"] = ContextVar("running", default=None)


class DeviceBatch:
    """Each column is [1, rows], or [axes, rows]. The pixels are still on the host.

    A script's forward step gets `by_key`, and what it changes there holds for the columns here too.
    """

    def __init__(self, batch: MicroBatch, sequences: Sequences, pool: RankPool, kernel: BlockKernel) -> None:
        columns = {**batch.columns, "padding_mask": batch.sample_of_row < 0}
        tensors = {name: upload(column.reshape(-1, batch.layout.rows), pool.device) for name, column in columns.items()}
        self.group = pool.view(batch.ranks, batch.a2a)
        self.pack = planned_pack(batch.layout, self.group, kernel, batch.one_exchange)
        self.pack.padding, self.pack.recompute = tensors["padding_mask"][0], batch.recompute
        of_row, tokens = sequences.in_pack(batch.samples, batch.sample_of_row)
        self.pack.sequences = PackSequences(upload(of_row, pool.device), upload(tokens, pool.device), len(sequences))
        self.on_host, self.sample_of_row = batch, batch.sample_of_row
        self.route, self.pixels, self.frames = batch.route, batch.pixels, batch.frames
        self.rows, self.uses_all_parameters = batch.layout.rows, batch.uses_all_parameters
        self._layout, self.step_mask_sums = batch.layout, batch.step_mask_sums
        self._loaded_mask, mask = columns["loss_mask"].copy(), tensors["loss_mask"]  # on a CPU the two share memory
        self._supervised, self._mask, self._mask_version = np.flatnonzero(columns["loss_mask"]), mask, mask._version
        self.by_key: dict[str, Any] = dict(
            tensors, packed_seq_params=self.pack, route=self.route, pixels=self.pixels, frames=self.frames
        )

    @property
    def tokens(self) -> Tensor:
        return self.by_key["tokens"]

    @property
    def labels(self) -> Tensor:
        return self.by_key["labels"]

    @property
    def loss_mask(self) -> Tensor:
        return self.by_key["loss_mask"]

    @property
    def position_ids(self) -> Tensor:
        return self.by_key["position_ids"]

    @cached_property
    def shift_route(self) -> ShiftRoute:
        return route_shift(self._layout)

    def is_loaders_mask(self, mask: Tensor) -> bool:
        """The device is read only where the script has written to the mask or made another."""
        if mask.data_ptr() == self._mask.data_ptr() and self._mask._version == self._mask_version:
            return True
        return np.array_equal(mask.detach().float().cpu().numpy(), self._loaded_mask[None])

    def supervised_rows(self, also: Tensor | None = None) -> tuple[np.ndarray, Tensor]:
        """The rows whose loss may count, and their mask [1, rows]. `also` is a mask that the script gave the model.

        The device is read only where the script has changed the mask or made another.
        """
        masks = [
            mask for mask in (also, self.by_key.get("loss_mask")) if mask is not None and mask.numel() == self.rows
        ]
        if (
            all(mask.data_ptr() == self._mask.data_ptr() for mask in masks)
            and self._mask._version == self._mask_version
        ):
            return self._supervised, self._mask
        merged, *others = (mask.detach().reshape(1, -1).float() for mask in masks or [self._mask])
        for mask in others:
            merged = torch.where(merged != 0, merged, mask)
        return np.flatnonzero(merged.cpu().numpy()), merged

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """Makes this the `running_batch`, and has Megatron's context-parallel getters answer with its group.

        It sets what the getters read, so it reaches those that users' code imported by name too.
        """
        token = _running.set(self)
        try:
            with temporarily(
                parallel_state,
                _CONTEXT_PARALLEL_GROUP=self.group,
                _CONTEXT_PARALLEL_GLOBAL_RANKS=list(self.group.global_ranks),
                _HIERARCHICAL_CONTEXT_PARALLEL_GROUPS=self.group.levels(),
            ):
                yield
        finally:
            _running.reset(token)


def running_batch() -> DeviceBatch | None:
    """The micro-batch whose forward step or loss function has called this, for hooks that are not handed it."""
    return _running.get()


def require_batch() -> DeviceBatch:
    """The running batch, for forward steps that only DHP's schedule calls."""
    if (batch := _running.get()) is None:
        raise RuntimeError("this forward step was called outside a planned step")
    return batch
