"""All of a gated delta net that mixes tokens, for a pack over a group: the convolution and the recurrence."""

from collections.abc import Callable
from functools import partial
from typing import cast

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.utils.checkpoint import checkpoint

from megatron_dhp.runtime.delta.exchange import Arrivals, incoming_states, preceding_rows
from megatron_dhp.runtime.delta.kernels import DeltaHeads, DeltaKernel
from megatron_dhp.runtime.delta.pack import DeltaPack

NORM_EPSILON = 1e-6  # added to the sum of squares, as flash-linear-attention and transformers do

Convolution = Callable[[Tensor], Tensor]  # causal, with its activation: [1, channels, T] to [1, channels, T or more]


def mix_tokens(
    qkv: Tensor,
    log_decay: Tensor,
    beta: Tensor,
    convolve: Convolution,
    pack: DeltaPack,
    *,
    kernel: DeltaKernel,
    normalise: bool = True,
    arrivals: Arrivals | None = None,
) -> Tensor:
    """[rows, value heads, value dim], from qkv [rows, channels], and `log_decay` and `beta` [rows, value heads].

    Every member of the pack's group must call it, and later run its backward. Each sample starts from a zero state.
    What padding and tail rows hold reaches no real row; their outputs and gradients are zero. `normalise` gives q and
    k unit length. A layer that runs twice passes one `arrivals` to both calls, and the second then sends nothing.
    """
    heads, alone, replay = kernel.workload.heads, pack.group.size() == 1, bool(arrivals)
    before = None if alone else preceding_rows(qkv, pack, arrivals, replay)
    # Cheap to repeat, and it would keep three more copies of qkv.
    prepare = partial(_convolved, convolve, pack, heads, normalise)
    q, k, v = checkpoint(prepare, qkv, before, use_reentrant=False, preserve_rng_state=False)
    log_decay, beta = pack.real_rows(log_decay), pack.real_rows(beta)
    with torch.autocast(qkv.device.type, enabled=False):
        if alone:
            out, _ = kernel.run(q, k, v, log_decay, beta, None, pack.pieces)
        else:
            # The rule is linear in the state, and treats each of its columns alike. So more columns, which start as the
            # identity and are given no values, yield how outputs and the last state depend on the incoming state.
            blank = pack.blank_states(heads, torch.promote_types(v.dtype, torch.float32))
            both, summaries = kernel.run(q, k, pad(v, (0, heads.key_dim)), log_decay, beta, blank, pack.pieces)
            out, readers = both.split([heads.value_dim, heads.key_dim], dim=2)
            states = incoming_states(cast(Tensor, summaries).unflatten(0, (-1, 2)), pack.group, arrivals, replay)
            out = out + _read(readers.contiguous(), states.to(out.dtype), pack)
    out, tail = pack.real_rows(out), pack.rows - pack.piece_rows
    return pad(out, (0, 0, 0, 0, 0, tail)) if tail else out


def _convolved(
    convolve: Convolution, pack: DeltaPack, heads: DeltaHeads, normalise: bool, qkv: Tensor, before: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """q, k and v for each value head."""
    strip = qkv.new_zeros(pack.strip_rows, qkv.shape[1]).index_copy_(0, pack.places, pack.real_rows(qkv))
    if before is not None:
        strip.index_copy_(0, pack.places_received, before)
    keys, v = convolve(strip.T[None])[0].T.split([2 * heads.sections[0], heads.sections[2]], dim=1)
    keys, v = keys.index_select(0, pack.places).unflatten(1, (-1, heads.key_dim)), v.index_select(0, pack.places)
    if normalise:
        precise = keys.to(torch.promote_types(keys.dtype, torch.float32))
        keys = (precise * (precise.square().sum(dim=2, keepdim=True) + NORM_EPSILON).rsqrt()).to(keys.dtype)
    served = heads.value_heads // heads.key_heads
    q, k = (each[:, :, None].expand(-1, -1, served, -1).flatten(1, 2).contiguous() for each in keys.chunk(2, dim=1))
    return q, k, v.unflatten(1, (-1, heads.value_dim))


def _read(readers: Tensor, states: Tensor, pack: DeltaPack) -> Tensor:
    """What each row [rows, H, K] reads from the incoming state of its piece, [samples, 2, H, K, V]."""
    by_sample = zip(readers.split(pack.sample_rows), states.unbind(), strict=True)
    read = [(rows.unflatten(0, (2, -1)).transpose(1, 2) @ state).transpose(1, 2) for rows, state in by_sample]
    return torch.cat([each.flatten(0, 1) for each in read])
