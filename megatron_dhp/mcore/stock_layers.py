"""The hooks by which Megatron's own layers are built to follow plans."""

from collections.abc import Callable
from functools import partial

from megatron_dhp.mcore.attention import build_with_dhp_attention
from megatron_dhp.mcore.delta_net import build_as_dhp_delta_net
from megatron_dhp.mcore.patching import Hook

_OF_ATTENTION = ("config", "submodules", "layer_number", "attn_mask_type", "attention_type")


def layer_hooks(is_on: Callable[[], bool] = lambda: True) -> tuple[Hook, ...]:
    """They leave alone what is built while `is_on` is false."""

    def build(ours: Callable[..., None], original: Callable[..., None], *args: object, **kwargs: object) -> None:
        (partial(ours, original) if is_on() else original)(*args, **kwargs)

    attention, layers = partial(build, build_with_dhp_attention), "megatron.core.transformer"
    return (
        Hook(
            f"{layers}.attention:Attention.__init__", attention, "puts DHP's attention into stock layers", _OF_ATTENTION
        ),
        Hook(
            f"{layers}.multi_latent_attention:MultiLatentAttention.__init__",
            attention,
            "it builds its core attention a second time",
            _OF_ATTENTION,
        ),
        Hook(
            "megatron.core.ssm.gated_delta_net:GatedDeltaNet.__init__",
            partial(build, build_as_dhp_delta_net),
            "makes stock gated delta nets follow plans",
        ),
    )
