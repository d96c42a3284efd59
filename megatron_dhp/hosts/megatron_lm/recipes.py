"""The hook that lets recipe files supply Megatron-LM's flags."""

import argparse
import sys
from collections.abc import Callable
from typing import Any

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.rules import missing_hierarchy
from megatron_dhp.errors import DHPError
from megatron_dhp.recipes.arguments import add_recipe_argument, apply_recipes, naming_sources


def parse_arguments(original: Callable[..., Any], extra_args_provider: Any = None, *rest: Any, **kwargs: Any) -> Any:
    parsers = []

    def add_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
        parsers.append(add_recipe_argument(extra_args_provider(parser) if extra_args_provider else parser))
        return parsers[-1]

    words = {word.partition("=")[0] for word in sys.argv[1:]}
    if words >= {"--dhp-config", "--yaml-cfg"}:
        raise DHPError("--yaml-cfg replaces every other argument, so --dhp-config would be lost: use one of them.")
    args = original(add_arguments, *rest, **kwargs)
    if "--dhp-config" not in words:
        return args
    with naming_sources(supplied := apply_recipes(args, parsers[-1], sys.argv[1:])):
        DHPConfig.from_arguments(args)
        for problem in missing_hierarchy(args):
            raise DHPError(problem)
    if "--global-batch-size" in supplied:
        args._is_global_batch_size_explicitly_specified = True
    if args.max_position_embeddings is None and not hasattr(args, "hf_model"):
        args.max_position_embeddings = args.seq_length  # Bridge has no key for it, and does the same
    return args
