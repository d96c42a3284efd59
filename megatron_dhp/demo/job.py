"""The demo's files and flags. None of them depends on the number of ranks or on the TP or PP size."""

import argparse
from collections.abc import Sequence
from pathlib import Path

from megatron_dhp.config.dhp import DHPConfig, add_dhp_arguments
from megatron_dhp.data.processors import require_vision_extra
from megatron_dhp.demo.clips import DEMO_MANIFEST, write_demo_data
from megatron_dhp.demo.tiny import write_tiny_model
from megatron_dhp.errors import DHPError
from megatron_dhp.local_ranks import natural_ranks
from megatron_dhp.outputs import check_output
from megatron_dhp.recipes.arguments import add_recipe_argument, apply_recipes
from megatron_dhp.recipes.files import shipped_recipes
from megatron_dhp.runtime.device import accelerator

# What the demo's recipe says of the tiny model, taken back when the user names another checkpoint.
_OWN_CHECKPOINT = (
    "vlm.random_init=false",
    "model={num_layers: null, num_attention_heads: null, num_query_groups: null}",
)


def demo_flags(output: Path, ranks: int, steps: int | None, manifest: str | None, extra: Sequence[str]) -> list[str]:
    """Writes the model's config, and data unless a manifest is given."""
    require_vision_extra()
    given = _peek(extra)
    if manifest is not None and not Path(manifest).exists():
        raise DHPError(f"--data {manifest} does not exist: name a file or folder of conversations.")
    if manifest is None:
        check_output(output / "data" / "train.jsonl", DEMO_MANIFEST)
    model = write_tiny_model(output / "model", tied_embeddings=True)
    data = manifest or str(write_demo_data(output / "data"))
    recipes = [str(shipped_recipes()["demo"]), *(_OWN_CHECKPOINT if given.hf_model else ())]
    flags = [word for recipe in recipes for word in ("--dhp-config", recipe)]
    # Flags would win over the user's recipes, so each is given only where those are silent.
    defaults = {"hf_model": model, "index_cache": output / "index", "dhp_step_log": output / "steps.jsonl"}
    if not (given.data_path or given.train_data_path):
        flags += ["--data-path", data] if given.split else ["--train-data-path", data]
        if not given.split:
            defaults["valid_data_path"] = Path(data)
    for name, path in defaults.items():
        if not getattr(given, name):
            flags += ["--" + name.replace("_", "-"), str(path)]
    if steps is not None:
        flags += ["--train-iters", str(steps)]
    if not DHPConfig.from_arguments(given).cpu and (accelerator() == "cpu" or natural_ranks(cpu=False) < ranks):
        flags.append("--dhp-cpu")
    return [*flags, *extra]


def _peek(extra: Sequence[str]) -> argparse.Namespace:
    parser = add_dhp_arguments(argparse.ArgumentParser(prog="megatron-dhp demo --", allow_abbrev=False, add_help=False))
    for name in ("--data-path", "--train-data-path", "--valid-data-path"):
        parser.add_argument(name, nargs="*")
    for name in ("--split", "--hf-model", "--index-cache"):
        parser.add_argument(name)
    given = add_recipe_argument(parser).parse_known_args(extra)[0]
    apply_recipes(given, parser, extra, whole_parser=False)
    return given
