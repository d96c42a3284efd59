"""Megatron's gated delta net layer, with its own parameters and checkpoints, over the group that a pack names."""

import contextlib
import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import tensor_parallel
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.ssm import gated_delta_net
from megatron.core.transformer import ModuleSpec, TransformerConfig
from torch import Tensor, nn
from torch.nn.functional import softplus

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import PlannedPack
from megatron_dhp.mcore.patching import temporarily
from megatron_dhp.runtime.delta.kernels import DeltaHeads, DeltaWorkload
from megatron_dhp.runtime.delta.mixer import mix_tokens
from megatron_dhp.runtime.delta.pack import delta_pack_of
from megatron_dhp.runtime.delta.select import DeltaChoice, select_delta_kernel

_Stock = gated_delta_net.GatedDeltaNet


class GatedDeltaNet(_Stock):  # type: ignore[misc, valid-type]
    """It has the name of Megatron's, by which Bridge's converters know how its parameters are split."""

    def __init__(self, config: TransformerConfig, *args: object, **kwargs: object) -> None:
        ranks = config.tensor_model_parallel_size
        if config.linear_num_key_heads % ranks or config.linear_num_value_heads % config.linear_num_key_heads:
            raise DHPError(
                f"a gated delta net has {config.linear_num_key_heads} key heads and {config.linear_num_value_heads} "
                f"value heads under TP {ranks}: TP must divide the key heads, and those the value heads. Change TP, "
                "or linear_num_key_heads and linear_num_value_heads."
            )
        kwargs.pop("cp_comm_type", None)  # core 0.17's layers pass it to a mixer that lacks it; a plan decides
        checking = next(kind for kind in _Stock.__mro__ if hasattr(sys.modules[kind.__module__], "HAVE_FLA"))
        with temporarily(sys.modules[checking.__module__], HAVE_FLA=True):
            super().__init__(config, *args, **kwargs)
        self.heads = DeltaHeads(
            key_heads=self.num_key_heads // self.tp_size,
            value_heads=self.num_value_heads // self.tp_size,
            key_dim=self.key_head_dim,
            value_dim=self.value_head_dim,
        )
        for shared in self.out_norm.parameters():
            # Each TP rank sees only its own heads. Before core 0.21, only sequence parallelism has that summed.
            summed = config.sequence_parallel and getattr(shared, "sequence_parallel", False)
            if self.tp_size > 1 and not (summed or getattr(shared, "sum_gradients_across_tp_domain", False)):
                shared.register_hook(partial(_summed_over, self.pg_collection.tp))

    def _setup_variant_attrs(self) -> None:
        """Core's own kernels are never called, so it must not miss them."""
        chooses = hasattr(self.config, "gdn_kernel_backend")
        with temporarily(self.config, gdn_kernel_backend="torch") if chooses else contextlib.nullcontext():
            super()._setup_variant_attrs()
        self.gated_delta_rule = mix_tokens

    def _validate_runtime_cp_size(self, cp_size: int) -> None:
        """Heads are not split over a group, so any size will do."""

    def choose_kernel(self) -> DeltaChoice:
        workload = DeltaWorkload(
            device=self.A_log.device,
            dtype=self.config.params_dtype,
            heads=self.heads,
            deterministic=self.config.deterministic_mode or torch.are_deterministic_algorithms_enabled(),
        )
        return select_delta_kernel(workload, only_torch=getattr(self.config, "gdn_kernel_backend", None) == "torch")

    def forward(
        self, hidden_states: Tensor, *args: object, packed_seq_params: PackedSeqParams | None = None, **kwargs: object
    ) -> tuple[Tensor, Tensor | None]:
        def run(hidden: Tensor) -> tuple[Tensor, Tensor | None]:
            mixed = self.forward_pre_attn_and_core_attn(hidden, packed_seq_params=packed_seq_params)
            return self.forward_post_core_attn(mixed) if self._in_two_stages else self.out_proj(mixed)

        if getattr(self, "recompute_gdn", False) and self.training:
            return tensor_parallel.checkpoint(run, False, hidden_states)
        return run(hidden_states)

    @property
    def _in_two_stages(self) -> bool:
        return hasattr(_Stock, "forward_post_core_attn")

    def forward_pre_attn_and_core_attn(
        self, hidden_states: Tensor, *args: object, packed_seq_params: PackedSeqParams | None = None, **kwargs: object
    ) -> Tensor:
        """From [rows or a TP share, 1, hidden] to the output projection's input [rows, 1, value channels]."""
        params, heads = packed_seq_params, self.heads
        if not isinstance(params, PlannedPack) or params.pack is None:
            raise DHPError(
                f"layer {self.layer_number} has DHP's gated delta net, but its micro-batch came from no plan: the "
                "training loop was not hooked, or the forward step dropped packed_seq_params. Call "
                "megatron_dhp.install() before training starts, and pass the batch's packed_seq_params to the model."
            )
        sections = [sum(heads.sections), heads.sections[2], heads.value_heads, heads.value_heads]
        qkv, gate, beta, alpha = self.in_proj(hidden_states)[0].squeeze(1).split(sections, dim=1)
        precise = torch.promote_types(qkv.dtype, torch.float32)
        out = mix_tokens(
            qkv,
            -self.A_log.to(precise).exp() * softplus(alpha.to(precise) + self.dt_bias),
            beta.to(precise).sigmoid(),
            self._convolve,
            delta_pack_of(params.pack, self.conv_kernel_dim - 1),
            kernel=self.choose_kernel().kernel,
            normalise=self.use_qk_l2norm,
            arrivals=params.arrivals,
        )

        def gated(out: Tensor, gate: Tensor) -> Tensor:
            return self._apply_gated_norm(out[None], gate.view_as(out)[None]).reshape(len(out), 1, -1)

        if self._in_two_stages and self.recompute_norm_out:
            self.norm_out_checkpoint = tensor_parallel.CheckpointWithoutOutput()
            return self.norm_out_checkpoint.checkpoint(gated, out, gate)
        return gated(out, gate)

    def _convolve(self, strip: Tensor) -> Tensor:
        # By a call of the module: under --overlap-param-gather its weight is stale until then.
        return self.act_fn(self.conv1d(strip))


def _summed_over(group: dist.ProcessGroup, gradient: Tensor) -> Tensor:
    total = gradient.clone()
    dist.all_reduce(total, group=group)
    return total


def delta_net_spec(
    *, in_proj: type[nn.Module], out_norm: Callable[..., nn.Module], out_proj: type[nn.Module]
) -> ModuleSpec:
    """What a layer's spec takes as its `self_attention`. The projections are local layers or Transformer Engine's."""
    parts = gated_delta_net.GatedDeltaNetSubmodules(in_proj=in_proj, out_norm=out_norm, out_proj=out_proj)
    return ModuleSpec(module=GatedDeltaNet, submodules=parts)


def build_as_dhp_delta_net(initialise: Callable[..., None], layer: nn.Module, *args: Any, **kwargs: Any) -> None:
    """A hook for the `__init__` of Megatron's layer, which becomes ours. A subclass has sums that we cannot know."""
    if type(layer) is _Stock:
        layer.__class__, initialise = GatedDeltaNet, GatedDeltaNet.__init__
    initialise(layer, *args, **kwargs)


def delta_nets_in(models: Sequence[nn.Module]) -> list[GatedDeltaNet]:
    return [module for model in models for module in model.modules() if isinstance(module, GatedDeltaNet)]
