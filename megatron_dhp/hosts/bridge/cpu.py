"""What Bridge needs, beyond Megatron itself, to train on CPU ranks over gloo."""

from collections.abc import Callable

from megatron.bridge.training.config import ConfigContainer

from megatron_dhp.mcore import cpu
from megatron_dhp.mcore.patching import Hook, Patches

_TRAINING = "megatron.bridge.training"
_patches = Patches("Megatron-Bridge")


def enable(config: ConfigContainer) -> None:
    """Puts Bridge on the CPU, for as long as the process lasts. It is safe to repeat."""
    _patches.apply(_HOOKS)
    cpu.enable()
    for name, value in {**cpu.ARGUMENTS, "persist_layer_norm": False, "bias_activation_fusion": False}.items():
        for section in (config.model, config.dist):
            if hasattr(section, name):
                setattr(section, name, value)


def _over_gloo(original: Callable[..., object], *args: object, **kwargs: object) -> object:
    return original(*args, **{**kwargs, "backend": "gloo"})


_HOOKS = (
    Hook(f"{_TRAINING}.setup:initialize_megatron", cpu.initialize_without_cuda, "it demands CUDA"),
    Hook(f"{_TRAINING}.setup:set_jit_fusion_options", cpu.do_nothing, "it needs a CUDA device"),
    Hook(f"{_TRAINING}.initialize:_bind_cuda_context_on_autograd_worker", cpu.do_nothing, "it needs a CUDA device"),
    Hook("torch.distributed:new_subgroups_by_enumeration", _over_gloo, "decentralized groups ask for NCCL"),
)
