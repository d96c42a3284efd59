"""Run an unmodified Megatron-LM script with DHP: `torchrun ... -m megatron_dhp.launch pretrain_gpt.py --dhp ...`."""

import argparse
import runpy
import sys
from collections.abc import Callable
from pathlib import Path

from megatron_dhp import pretrain_vlm
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore import mindspeed
from megatron_dhp.mcore.installed import require_megatron
from megatron_dhp.mcore.patching import Hook, Patches
from megatron_dhp.runtime.device import accelerator

AddArguments = Callable[[argparse.ArgumentParser], argparse.ArgumentParser]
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
    if not _is_given("--dhp", "--dhp-config"):
        return
    if not _is_given("--hf-model", "--dhp-config"):
        from megatron_dhp.hosts.megatron_lm.startup import LLAVA_REFUSAL

        raise DHPError(f"{LLAVA_REFUSAL} Given --hf-model, this script does just that.")
    raise SystemExit(pretrain_vlm.main())


def _is_given(*flags: str) -> bool:
    return any(word.partition("=")[0] in flags for word in sys.argv[1:])


def _run(script: Path) -> None:
    if not script.is_file():
        raise DHPError(f"there is no script {script}: name it before its flags. {_USAGE}")
    # As under `python SCRIPT`, and before Megatron is imported, so that a checkout runs on its own core.
    sys.argv = sys.argv[1:]
    sys.path.insert(0, str(script.resolve().parent))
    require_megatron()
    mindspeed.activate()
    if "--dhp-cpu" not in sys.argv and accelerator() == "cpu":
        sys.stderr.write("[dhp] no accelerator was found: turning on --dhp-cpu\n")
        sys.argv.insert(1, "--dhp-cpu")
    from megatron_dhp.hosts.megatron_lm import hooks

    hooks.install()
    watch = Patches("Megatron-LM")
    if script.name == "pretrain_vlm.py" and _is_given("--dhp", "--dhp-config"):
        watch.apply([Hook("megatron.training.arguments:parse_args", _stop_if_llava, "finds out what the script is")])
    try:
        runpy.run_path(str(script), run_name="__main__")
    except _TrainsLLaVA:
        watch.undo()
        divert_vlm()


class _TrainsLLaVA(BaseException):
    """Ends a script that has got as far as its flags: it has imported `LLaVAModel`, and takes no --hf-model."""


def _stop_if_llava(
    parse: Callable[..., argparse.Namespace],
    extra_args_provider: AddArguments | None = None,
    *args: object,
    **kwargs: object,
) -> argparse.Namespace:
    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parser = extra_args_provider(parser) if extra_args_provider else parser
        if hasattr(sys.modules["__main__"], "LLaVAModel") and "--hf-model" not in parser._option_string_actions:
            raise _TrainsLLaVA
        return parser

    return parse(add_arguments, *args, **kwargs)


if __name__ == "__main__":
    raise SystemExit(main())
