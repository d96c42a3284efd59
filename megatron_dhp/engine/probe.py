"""Shows before step 1 that a token on one rank reaches the outputs of the others, in every layer."""

from collections.abc import Iterator, Sequence

import torch
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.attention import Attention
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.identity_op import IdentityOp
from torch import Tensor, nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import DHPAttention, planned_pack
from megatron_dhp.mcore.delta_net import GatedDeltaNet
from megatron_dhp.mcore.latent import key_width
from megatron_dhp.mcore.layers import layers_of
from megatron_dhp.planner import Problem
from megatron_dhp.runtime.delta.reference import DeltaReference
from megatron_dhp.runtime.groups import GroupView, RankPool
from megatron_dhp.runtime.kernels import BlockKernel
from megatron_dhp.runtime.layout import PackLayout

_RING = 3
_WIDEST_WINDOW = 4096  # the probe's sample ends past windows up to this one
_TOLERANCE = 0.05  # far above 16-bit rounding, and far below a missing block


def attention_modules(decoders: Sequence[nn.Module]) -> list[DHPAttention]:
    """The core attention of every layer that has one, or an error if a layer mixes tokens by other means than ours."""
    found = []
    for decoder in decoders:
        for number, layer in enumerate(layers_of(decoder)):
            attention = getattr(layer, "self_attention", None)
            if type(attention) in (GatedDeltaNet, IdentityOp):  # the latter in a `HybridModel`'s MLP layers
                continue
            core = attention.core_attention if isinstance(attention, Attention) else attention
            if not isinstance(core, DHPAttention):
                name = type(layer if core is None else core).__name__
                raise DHPError(
                    f"layer {getattr(layer, 'layer_number', number + 1)} has {name} "
                    "where DHP's attention belongs, so it would see only a rank's share of each sample. Build the "
                    "model after megatron_dhp.install(), from Megatron's SelfAttention or GatedDeltaNet."
                )
            found.append(core)
    return found


def probe_attention(
    modules: Sequence[DHPAttention], config: TransformerConfig, problem: Problem, pool: RankPool, kernel: BlockKernel
) -> DHPError | None:
    """What is wrong, if anything. All ranks of the pool call it, and it runs to its end whatever it finds.

    With equal scores, and a value on token 0 alone, causal attention gives token t exactly 1 / (t + 1) of it.
    A sink takes its share, and past a window nothing is left.
    """
    heads = max(1, config.num_attention_heads // config.tensor_model_parallel_size)
    reach = min(max((module.window or 0 for module in modules), default=0), _WIDEST_WINDOW) // 2
    finding = None
    for group in _probe_groups(problem, pool):
        layout = PackLayout([(4 + 2 * (reach // group.size())) * group.size()], group.size(), group.rank())
        params = planned_pack(layout, group, kernel)
        position = torch.from_numpy(layout.source()).to(pool.device)
        query = torch.zeros(layout.rows, heads, key_width(config), dtype=config.params_dtype, device=pool.device)
        key = query[:, : problem.kv_heads].clone()
        value = key + (position == 0)[:, None, None]
        for module in modules:
            with torch.no_grad():  # and past its hooks, in which DDP would start to gather the weights
                output = module.forward(query, key, value, None, AttnMaskType.causal, packed_seq_params=params)
                error = _probe_error(output.unflatten(1, (heads, -1)), position, module.window, module.sinks(query))
            if not error < _TOLERANCE and finding is None:
                finding = DHPError(
                    f"the start-up probe failed in layer {module.layer_number} on {group}: token 0 does not reach "
                    f"the outputs on pool rank {pool.rank} as it must (relative error {error:.2g}), so gradients "
                    f"would be wrong. Run `megatron-dhp verify`, and try another --dhp-kernel than {kernel.name}."
                )
    return finding


def _probe_error(output: Tensor, position: Tensor, window: int | None, sinks: Tensor | None) -> float:
    keys = ((position + 1).clamp(max=window) if window else position + 1)[:, None, None]
    share = 1 / (keys + (0 if sinks is None else sinks.float().exp()[:, None]))
    expected = share * (position[:, None, None] < keys)
    return ((output.float() - expected).abs() / (share + torch.finfo(output.dtype).tiny)).max().item()


def probe_delta_nets(layers: Sequence[GatedDeltaNet], problem: Problem, pool: RankPool) -> DHPError | None:
    """Likewise for gated delta nets: two samples over each group, against the recurrence token by token."""
    finding = None
    for kernel in dict.fromkeys(layer.choose_kernel().kernel for layer in layers):
        for group in _probe_groups(problem, pool):
            reference = DeltaReference([8 * group.size() + 1, 5], kernel.workload)
            error = max(reference.errors(group, kernel))
            if not error < max(_TOLERANCE, 2 * max(reference.limits)) and finding is None:
                finding = DHPError(
                    f"the start-up probe of the gated delta net layers failed on {group}: results on pool rank "
                    f"{pool.rank} are not those of unsplit samples (relative error {error:.2g}), so gradients would be "
                    f"wrong with the kernel {kernel.name}. Run `megatron-dhp verify`."
                )
    return finding


def _probe_groups(problem: Problem, pool: RankPool) -> Iterator[GroupView]:
    """The pool cut into small rings, and again into a2a x ring groups if plans may hold those."""
    smallest_a2a = min((a2a for a2a, _ in problem.allowed_shapes() if a2a > 1), default=None)
    for a2a in (1, smallest_a2a) if smallest_a2a else (1,):
        usable, size = pool.size // a2a * a2a, a2a * _RING
        last = max(0, usable // size - 1) * size  # the last group takes the remainder, so that no rank is alone
        if pool.rank < usable:
            first = min(pool.rank // size * size, last)
            yield pool.view(range(first, usable if first == last else first + size), a2a)
