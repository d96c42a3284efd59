"""Our attention as a layer spec's `core_attention`, and the pack description that reaches it."""

import contextlib
import copy
import inspect
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from megatron.core import parallel_state
from megatron.core.dist_checkpointing.mapping import ShardedStateDict
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.process_groups_config import ProcessGroupCollection
from megatron.core.tensor_parallel import set_tensor_model_parallel_attributes
from megatron.core.transformer import ModuleSpec, TransformerConfig
from megatron.core.transformer.enums import AttnMaskType
from megatron.core.transformer.utils import make_sharded_tensors_for_checkpoint
from torch import Tensor, nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.balance import BalanceLoss
from megatron_dhp.mcore.windows import layer_window
from megatron_dhp.runtime.attention import AttentionPack, KeptAttention, packed_attention
from megatron_dhp.runtime.delta.exchange import Arrivals
from megatron_dhp.runtime.device import upload
from megatron_dhp.runtime.groups import GroupView
from megatron_dhp.runtime.kernels import BlockKernel
from megatron_dhp.runtime.layout import PackLayout

_STOCK_CORES = ("DotProductAttention", "TEDotProductAttention", "Gemma3TEDotProductAttention")
_exempt = ContextVar("exempt", default=False)


class PackSequences(NamedTuple):
    """The loader's sequences that have rows in a pack, numbered from 1. Each is a sample, or several in a row."""

    of_row: Tensor  # [rows]; 0 for padding
    tokens: Tensor  # [1 + sequences]: in the whole of each
    in_step: int  # how many the step has


@dataclass
class PlannedPack(PackedSeqParams):
    """A pack and its group. It goes with the micro-batch, since backward runs after other groups were in use."""

    pack: AttentionPack | None = None
    kernel: BlockKernel | None = None
    positions: Tensor | None = None  # [rows]: where each row lies within its sample
    angles: Tensor | None = None  # [rows, 1, 1, head_dim], from a model that makes its own rotary angles
    padding: Tensor | None = None  # bool [rows]
    sequences: PackSequences | None = None
    balance: BalanceLoss | None = None  # from a model whose experts have transformers' balance loss
    recompute: int = 0  # layers of the whole model
    kept: KeptAttention | None = None  # in the copy that a recomputed layer gets
    arrivals: Arrivals | None = None  # likewise, for a gated delta net


def planned_pack(layout: PackLayout, group: GroupView, kernel: BlockKernel, one_exchange: bool = False) -> PlannedPack:
    # A script that reads the bounds finds as many samples as there are: a prefix counts with its first branch.
    ends = np.delete(np.cumsum([layout.lengths, layout.padded_lengths], axis=1), layout.prefixes, axis=1)
    bounds = np.pad(ends, ((0, 0), (1, 0)))
    real, padded = upload(bounds.astype(np.int32), group.device)
    longest = int(max(np.diff(bounds[1]).max(), (layout.first_positions + layout.padded_lengths).max()))
    return PlannedPack(
        qkv_format="thd",
        cu_seqlens_q=real,
        cu_seqlens_kv=real,
        cu_seqlens_q_padded=padded,
        cu_seqlens_kv_padded=padded,
        max_seqlen_q=longest,
        max_seqlen_kv=longest,
        local_cp_size=group.size(),
        cp_group=group,
        pack=AttentionPack(layout, group, one_exchange),
        kernel=kernel,
        positions=upload(layout.positions(), group.device),
    )


def softcap_of(config: TransformerConfig) -> float | None:
    return getattr(config, "attn_logit_softcapping", None)  # megatron-core 0.17 has none


class DHPAttention(nn.Module):
    """Causal attention within each sample of a pack, over the group that the pack names.

    It has the layer's window, sinks and soft cap. Learnable sinks are named, shared out and stored as Megatron's are.
    """

    def __init__(
        self,
        config: TransformerConfig,
        layer_number: int,
        *args: object,
        softmax_scale: float | None = None,
        pg_collection: ProcessGroupCollection | None = None,
        **kwargs: object,
    ) -> None:
        super().__init__()
        self.layer_number = layer_number
        self.softmax_scale = softmax_scale
        self.window, self.softcap = layer_window(config, layer_number), softcap_of(config)
        self.softmax_offset: Tensor | None = None
        self._off_by_one = config.softmax_type == "off-by-one"
        if config.softmax_type == "learnable":
            self._tp_group = pg_collection.tp if pg_collection else parallel_state.get_tensor_model_parallel_group()
            self._stores_extra_state = config.transformer_impl == "transformer_engine"
            heads = config.num_attention_heads // self._tp_group.size()
            sinks = torch.zeros(heads, device=torch.cuda.current_device(), dtype=config.params_dtype)
            if config.perform_initialization:
                config.init_method(sinks)
            self.softmax_offset = nn.Parameter(sinks)
            set_tensor_model_parallel_attributes(self.softmax_offset, True, 0, 1)

    def sinks(self, query: Tensor) -> Tensor | None:
        """A score for each head of this query."""
        return query.new_zeros(query.shape[-2]) if self._off_by_one else self.softmax_offset

    def sharded_state_dict(
        self,
        prefix: str = "",
        sharded_offsets: tuple[tuple[int, int, int], ...] = (),
        metadata: dict[str, Any] | None = None,
    ) -> ShardedStateDict:
        if self.softmax_offset is None:
            return {}
        state = self.state_dict(keep_vars=True)
        if self._stores_extra_state:  # Transformer Engine's attention asks a checkpoint for it; it is empty without FP8
            state["_extra_state"] = torch.empty(0, dtype=torch.uint8)
        groups = {"tp_group": self._tp_group, "dp_cp_group": (metadata or {}).get("dp_cp_group")}
        return make_sharded_tensors_for_checkpoint(state, prefix, {"softmax_offset": 0}, sharded_offsets, **groups)

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *args: Any, **kwargs: Any) -> None:
        state_dict.pop(f"{prefix}_extra_state", None)
        super()._load_from_state_dict(state_dict, prefix, *args, **kwargs)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attention_mask: Tensor | None = None,
        attn_mask_type: AttnMaskType | None = None,
        attention_bias: Tensor | None = None,
        packed_seq_params: PackedSeqParams | None = None,
    ) -> Tensor:
        """Takes [rows, heads, dim] or [rows, 1, heads, dim], and returns the same with the heads flattened."""
        params = packed_seq_params
        if not isinstance(params, PlannedPack) or params.pack is None or params.kernel is None:
            raise DHPError(
                f"layer {self.layer_number} has DHP's attention, but its micro-batch came from no plan: the training "
                "loop was not hooked, or the forward step dropped packed_seq_params. Call megatron_dhp.install() "
                "before training starts, and pass the batch's packed_seq_params to the model."
            )
        if attention_bias is not None:
            raise DHPError(f"layer {self.layer_number} has an attention bias, which DHP's kernels lack; remove it.")
        if attn_mask_type is not None and "causal" not in attn_mask_type.name:
            raise DHPError(f"layer {self.layer_number} asks for the mask {attn_mask_type.name}; DHP is causal only.")
        if params.kernel.workload.softcap != self.softcap:
            raise DHPError(
                f"layer {self.layer_number} has the soft cap {self.softcap}, and the model's kernel has "
                f"{params.kernel.workload.softcap}; give all layers the same attn_logit_softcapping."
            )
        q, k, v = (tensor.flatten(0, -3) for tensor in (query, key, value))
        out = packed_attention(
            q,
            k,
            v,
            params.pack,
            scale=self.softmax_scale,
            kernel=params.kernel,
            kept=params.kept,
            window=self.window,
            sinks=self.sinks(q),
        )
        return out.reshape(*query.shape[:-2], -1)


def with_dhp_attention(layer_spec: ModuleSpec) -> ModuleSpec:
    """A copy of a transformer layer's spec, local or Transformer Engine's, with our attention in it."""
    spec = copy.deepcopy(layer_spec)
    spec.submodules.self_attention.submodules.core_attention = DHPAttention
    return spec


def build_with_dhp_attention(initialise: Callable[..., None], *args: object, **kwargs: object) -> None:
    """A hook for `Attention.__init__`: causal self-attention gets our core in place of Megatron's or its vendors'.

    Other layers, such as a vision tower's, keep theirs, and so does a user's own core, whose sums we cannot know.
    None of them may have context parallelism, which would run over the static group.
    """
    call = inspect.signature(initialise).bind(*args, **kwargs)
    given = call.arguments
    core = given["submodules"].core_attention
    causal = given["attention_type"] == "self" and "causal" in given["attn_mask_type"].name
    if causal and _is_stock(core) and not _exempt.get():
        given["submodules"] = copy.copy(given["submodules"])
        given["submodules"].core_attention = DHPAttention
    elif given["config"].context_parallel_size > 1 and not (isinstance(core, type) and issubclass(core, DHPAttention)):
        raise DHPError(
            f"layer {given['layer_number']} keeps {getattr(core, '__name__', core)} as its attention, with a "
            "context-parallel size over 1, so it would exchange tokens over the static group. Use Megatron's causal "
            "attention in a language model, and context_parallel_size=1 in a vision tower's config."
        )
    initialise(*call.args, **call.kwargs)


@contextlib.contextmanager
def stock_attention() -> Iterator[None]:
    """Layers that are built inside keep the attention of their spec, even if it is causal."""
    token = _exempt.set(True)
    try:
        yield
    finally:
        _exempt.reset(token)


def _is_stock(core: object) -> bool:
    package = getattr(core, "__module__", "").partition(".")[0]
    return package == "mindspeed" or (package == "megatron" and getattr(core, "__name__", "") in _STOCK_CORES)
