"""Choose the fastest block kernel that is installed, fits and passes a trial."""

import functools
import logging
import math

import torch

from megatron_dhp.config.dhp import KERNEL_NAMES
from megatron_dhp.errors import DHPError
from megatron_dhp.runtime.kernels.ascend import AscendKernel
from megatron_dhp.runtime.kernels.base import BlockKernel, UnfitError, Workload
from megatron_dhp.runtime.kernels.cudnn import TorchCudnnKernel
from megatron_dhp.runtime.kernels.dense import CpuKernel, EfficientKernel
from megatron_dhp.runtime.kernels.flash import Flash2Kernel, Flash3Kernel, TorchFlashKernel
from megatron_dhp.runtime.kernels.transformer_engine import TransformerEngineKernel
from megatron_dhp.runtime.kernels.trial import trial_faults

logger = logging.getLogger(__name__)

FASTEST_FIRST: tuple[type[BlockKernel], ...] = (
    Flash3Kernel,
    TransformerEngineKernel,
    TorchCudnnKernel,
    Flash2Kernel,
    TorchFlashKernel,
    EfficientKernel,
    AscendKernel,
    CpuKernel,
)


def select_kernel(
    name: str = "auto",
    *,
    device: torch.device,
    dtype: torch.dtype,
    head_dim: int,
    deterministic: bool = False,
    windows: bool = False,
    softcap: float | None = None,
) -> BlockKernel:
    """The kernel called `name`, or for "auto" the fastest one. Equal requests share one kernel and one trial.

    `windows` says that some calls will have one. A `softcap` holds in every call: see `Workload`.
    """
    if name not in KERNEL_NAMES:
        raise DHPError(f"attention kernel {name!r} is unknown; use one of {', '.join(KERNEL_NAMES)}")
    if head_dim < 1:
        raise DHPError(f"head size {head_dim} is not positive")
    if softcap is not None and not 0 < softcap < math.inf:
        raise DHPError(f"the soft cap {softcap} is not a positive number; use one, or None for no cap")
    deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    return _select(
        name,
        Workload(
            device=torch.device(device),
            dtype=dtype,
            head_dim=head_dim,
            deterministic=deterministic,
            windows=windows,
            softcap=float(softcap) if softcap else None,
        ),
    )


@functools.cache
def _select(name: str, workload: Workload) -> BlockKernel:
    if name == "auto":
        candidates = [kind for kind in FASTEST_FIRST if kind.device_type == workload.device.type]
    else:
        candidates = [kind for kind in FASTEST_FIRST if kind.name == name]
    reasons = []
    for kind in candidates:
        try:
            kernel = _proven(kind, workload, only_if_preferred=name == "auto")
        except UnfitError as reason:
            reasons.append(f"{kind.name} {reason}")
        else:
            logger.info("attention kernel: %s%s", kernel.name, "".join(f"; {reason}" for reason in reasons))
            return kernel
    remedy = "use another precision or head size" if name == "auto" else 'choose "auto"'
    if name == "auto" and workload.softcap and workload.device.type != "cpu":
        remedy = "a soft cap needs a GPU with FlashAttention 2 or 3 installed, in bf16 or fp16"
    raise DHPError(
        f"attention kernel {name!r} cannot run {workload.dtype} with head size {workload.head_dim} on "
        f"{workload.device}: {'; '.join(reasons) or 'no kernel exists for this device'}; {remedy}"
    )


def _proven(kind: type[BlockKernel], workload: Workload, *, only_if_preferred: bool) -> BlockKernel:
    try:
        kernel = kind(workload)
        if only_if_preferred and not kernel.preferred:
            raise UnfitError("is used on this device only when named")
        with torch.inference_mode(False), torch.autocast(workload.device.type, enabled=False):
            faults = trial_faults(kernel)
    except UnfitError:
        raise
    except Exception as error:  # a release whose private functions we do not know
        faults = [f"{type(error).__name__}: {error}"]
    if faults:
        logger.warning("attention kernel %s failed its trial and is not used: %s", kind.name, ", ".join(faults))
        raise UnfitError(f"failed its trial ({', '.join(faults)})")
    return kernel
