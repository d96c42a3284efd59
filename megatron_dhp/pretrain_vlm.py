"""Fine-tune a Hugging Face checkpoint in Megatron's loop: `torchrun ... -m megatron_dhp.pretrain_vlm --dhp ...`."""

import os
import sys

from megatron_dhp.errors import DHPError
from megatron_dhp.mcore import mindspeed
from megatron_dhp.mcore.installed import require_megatron


def main() -> int:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron demands it under TP and CP, before CUDA starts
    try:
        require_megatron()
        mindspeed.activate()  # on Ascend it must come before Megatron is imported
        from megatron_dhp.finetune.training import pretrain

        pretrain()
    except DHPError as error:
        sys.stderr.write(f"pretrain_vlm: {error}\n")  # in one piece, as all ranks write at once
        return 2
    return 0


if __name__ == "__main__":
    raise SystemExit(main())
