"""Makes a `HybridModel`, whose layers are attention, gated delta nets, MLPs and experts, take planned packs."""

from collections.abc import Sequence

from megatron.core.transformer.transformer_block import TransformerBlock
from torch import nn

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.layers import blocks_of
from megatron_dhp.mcore.patching import Patches


def prepare_hybrids(language_models: Sequence[nn.Module], patches: Patches) -> None:
    """Leaves other models alone."""
    for model in language_models:
        if isinstance(model.decoder, TransformerBlock) or not hasattr(model, "hybrid_layer_pattern"):
            continue
        if not hasattr(model.decoder, "_resolve_runtime_cp_layout"):
            raise DHPError(
                f"DHP trains a {type(model).__name__} only on megatron-core 0.21 or newer: upgrade it, or build the "
                "same layers as a GPTModel, with --experimental-attention-variant and --linear-attention-freq."
            )
        # All layers take one layout, so no rows move between them. Core would ask for a group of TP x CP to do that.
        for stack in blocks_of(model):
            patches.set(stack, "_resolve_runtime_cp_layout", lambda pack: (getattr(pack, "cp_group", None), None))
