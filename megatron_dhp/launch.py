"""Run an unmodified Megatron-LM script with DHP: `torchrun ... -m megatron_dhp.launch pretrain_gpt.py --dhp ...`."""

import runpy
import sys
from pathlib import Path

import megatron_dhp
from megatron_dhp.errors import DHPError

_USAGE = "usage: torchrun [OPTIONS] -m megatron_dhp.launch SCRIPT [--dhp] [FLAGS OF THE SCRIPT]"


def main() -> int:
    if sys.argv[1:2] in ([], ["-h"], ["--help"]):
        print(f"{_USAGE}\n\nRuns a Megatron-LM training script with DHP's flags. SCRIPT --help lists them.")
        return 0 if sys.argv[1:] else 2
    try:
        _run(Path(sys.argv[1]))
    except DHPError as error:
        sys.stderr.write(f"megatron_dhp.launch: {error}\n")  # in one piece, as all ranks write at once
        return 2
    return 0


def divert_vlm() -> None:
    """For Megatron-LM's own `pretrain_vlm.py`: with `--dhp`, train DHP's vision-language model instead, and exit."""
    flags = {word.partition("=")[0] for word in sys.argv[1:]}
    if not flags & {"--dhp", "--dhp-config"}:
        return
    if not flags & {"--hf-model", "--dhp-config"}:
        from megatron_dhp.hosts.megatron_lm.models import LLAVA_REFUSAL

        raise DHPError(f"{LLAVA_REFUSAL} Given --hf-model, this script does just that.")
    from megatron_dhp import pretrain_vlm

    raise SystemExit(pretrain_vlm.main())


def _run(script: Path) -> None:
    if not script.is_file():
        raise DHPError(f"there is no script {script}: name it before its flags. {_USAGE}")
    # As under `python SCRIPT`, and before Megatron is imported, so that a checkout runs on its own core.
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(script.resolve().parent))

    from megatron_dhp.mcore import mindspeed
    from megatron_dhp.runtime.device import accelerator

    mindspeed.activate()
    if "--dhp-cpu" not in sys.argv and accelerator() == "cpu":
        sys.stderr.write("[dhp] no accelerator was found: turning on --dhp-cpu\n")
        sys.argv.insert(1, "--dhp-cpu")
    if script.name == "pretrain_vlm.py" and _builds_llava(script.read_bytes()):
        divert_vlm()
    megatron_dhp.install()
    runpy.run_path(str(script), run_name="__main__")


def _builds_llava(source: bytes) -> bool:
    return b"LLaVAModel(" in source and b"--hf-model" not in source


if __name__ == "__main__":
    raise SystemExit(main())
