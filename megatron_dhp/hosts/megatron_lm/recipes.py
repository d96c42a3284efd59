"""The hook that lets recipe files supply Megatron-LM's flags."""

import argparse
import sys
from collections.abc import Callable

from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.rules import require_hierarchy
from megatron_dhp.errors import DHPError
from megatron_dhp.recipes.arguments import add_recipe_argument, apply_recipes


def parse_arguments(
    original: Callable[..., argparse.Namespace],
    extra_args_provider: Callable[[argparse.ArgumentParser], argparse.ArgumentParser] | None = None,
    *rest: object,
    **kwargs: object,
) -> argparse.Namespace:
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
    # Megatron's fault tolerance and in-process restart peek at the flags so, without those that the script adds.
    is_peek = extra_args_provider is None and kwargs.get("ignore_unknown_args", False)
    supplied = apply_recipes(args, parsers[-1], sys.argv[1:], whole_parser=not is_peek)
    DHPConfig.from_arguments(args)
    require_hierarchy(args)
    if "--global-batch-size" in supplied and hasattr(args, "_is_global_batch_size_explicitly_specified"):
        args._is_global_batch_size_explicitly_specified = True
    if args.max_position_embeddings is None and not hasattr(args, "hf_model"):
        args.max_position_embeddings = args.seq_length  # Bridge has no key for it, and does the same
    return args
