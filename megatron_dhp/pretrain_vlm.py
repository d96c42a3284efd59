"""Fine-tune a Hugging Face checkpoint in Megatron's loop: `torchrun ... -m megatron_dhp.pretrain_vlm --dhp ...`."""

import os
import sys
import traceback
from contextlib import nullcontext

from megatron_dhp.errors import DHPError
from megatron_dhp.finetune.console import DHP_LINES, Console, quiet_console, report_error
from megatron_dhp.finetune.help import HELP
from megatron_dhp.mcore import mindspeed
from megatron_dhp.mcore.installed import require_megatron


def main() -> int:
    os.environ.setdefault("CUDA_DEVICE_MAX_CONNECTIONS", "1")  # Megatron demands it under TP and CP, before CUDA starts
    words = set(sys.argv[1:])
    if words & {"-h", "--help", "--help-all"} and int(os.environ.get("LOCAL_RANK", 0)):
        return 0
    if "--help-all" in words:
        sys.argv[1:] = ["--help"]
    elif words & {"-h", "--help"}:
        print(HELP)
        return 0
    with nullcontext(Console()) if words & {"--verbose", "--help-all"} else quiet_console() as console:
        if "--dhp-calibrate-only" in words:  # its lines are its result
            console.let_through(DHP_LINES)
        return _train(console)


def _train(console: Console) -> int:
    try:
        require_megatron()
        mindspeed.activate()  # on Ascend it must come before Megatron is imported
        from megatron_dhp.finetune.training import pretrain

        pretrain(console)
    except DHPError as error:
        _fail(console, f"pretrain_vlm: {error}")
        return 2
    except Exception:
        _fail(console, traceback.format_exc())
        return 1
    except SystemExit as end:  # Megatron prints its reason like any other line
        if end.code and not int(os.environ.get("LOCAL_RANK", 0)) and (reason := console.last_words()):
            report_error(reason)
        raise
    return 0


def _fail(console: Console, message: str) -> None:
    if console.shows_progress:  # the standard output is then the log
        print(message)
    report_error(message)


if __name__ == "__main__":
    raise SystemExit(main())
