"""`megatron-dhp check`: the start-up rules on a launch script's flags and recipes, with no GPU and no Megatron."""

import argparse
import dataclasses
import difflib
from collections.abc import Sequence
from pathlib import Path

from megatron_dhp import registry
from megatron_dhp.config.dhp import DHPConfig, add_dhp_arguments
from megatron_dhp.config.fine_tuning import add_fine_tuning_arguments, fine_tuning_settings
from megatron_dhp.config.lora import LoRASettings, add_lora_arguments, lora_settings
from megatron_dhp.config.refusals import Refusal, Spelling, flag
from megatron_dhp.config.rules import freezing_refusals, idle_planner_settings, sharing_refusals, validate
from megatron_dhp.config.unsupported import UNSUPPORTED, UNSUPPORTED_CHOICES, UNSUPPORTED_IN_SCRIPTS
from megatron_dhp.data.settings import DataSettings, add_data_arguments
from megatron_dhp.errors import DHPError
from megatron_dhp.hf_checkpoint import Checkpoint, ConfigSection, open_checkpoint
from megatron_dhp.recipes.arguments import add_recipe_argument, apply_recipes
from megatron_dhp.recipes.files import shipped_recipes


def main(argv: Sequence[str]) -> int:
    parser = _parser()
    args, others = parser.parse_known_args(argv)
    _refuse_misspelt(parser, others)
    supplied = apply_recipes(args, parser, argv, whole_parser=False)
    checkpoint = _find_checkpoint(args.hf_model) if args.hf_model else None
    has_encoder = checkpoint is None or registry.family_of(checkpoint).encoder is not None
    if checkpoint:
        _take_dimensions(args, checkpoint)
    if args.group_query_attention and args.num_query_groups is None:
        args.num_query_groups = 1  # Megatron's default
    # Megatron ignores --num-query-groups without the switch; alone, it can only mean the KV heads.
    args.group_query_attention |= args.num_attention_heads is None
    dhp = DHPConfig.from_arguments(args)
    DataSettings.from_arguments(args)
    if args.hf_model and "--hf-model" not in supplied:  # only pretrain_vlm.py has the flag, and it always plans
        Spelling.of_arguments(args).refuse(idle_planner_settings(dhp))
        Spelling.of_arguments(args).refuse(_changes_to_attention(args))
        dhp = dataclasses.replace(dhp, enabled=True)
    validate(args, dhp, world_size=args.world_size)
    fine_tuning_settings(args, has_encoder=has_encoder)
    lora = lora_settings(args, has_encoder=has_encoder)
    if checkpoint and lora.targets:
        _check_lora_targets(lora, args.hf_model)
    if checkpoint:
        gated = registry.family_of(checkpoint).gated
        Spelling.of_arguments(args).refuse(sharing_refusals(args, args.world_size, has_delta_nets=gated))
    Spelling.of_arguments(args).refuse(freezing_refusals(args, has_encoder=has_encoder))
    print(f"ok: these flags meet every rule{' of --dhp' if dhp.enabled else ''}")
    if dhp.enabled and args.attention_dropout is None and not args.hf_model:
        print("note: Megatron's own scripts default to --attention-dropout 0.1, which --dhp refuses; give them 0")
    return 0


def _changes_to_attention(args: argparse.Namespace) -> list[Refusal]:
    return [
        Refusal(name, value, "but the checkpoint in {hf_model} has plain attention", "drop it, or its recipe")
        for name in ("window_size", "softmax_type", "attn_logit_softcapping")
        if (value := getattr(args, name)) not in (None, "vanilla")
    ]


def _find_checkpoint(name: str) -> Checkpoint | None:
    """The checkpoint's config. None if it is out of reach, for a launch script may be checked away from its cluster."""
    if Path(name).expanduser().exists():
        return open_checkpoint(name)
    for preset in registry.presets().values():
        if preset.hub_name == name:
            return Checkpoint(name, Path(), ConfigSection(preset.config, f"the config of {name}"))
    try:
        return open_checkpoint(name)
    except DHPError as error:
        print(f"not checked: the model's family and dimensions, as {error}")
        return None


def _check_lora_targets(lora: LoRASettings, model: str) -> None:
    from megatron_dhp.models.adapter import choose_adapters  # only now: the other rules need no torch
    from megatron_dhp.models.description import ModelDescription

    try:
        description = ModelDescription.load(model)
    except DHPError as error:
        print(f"not checked: the names in --lora-targets, as {error}")
    else:
        choose_adapters(lora, description)


def _take_dimensions(args: argparse.Namespace, checkpoint: Checkpoint) -> None:
    """Give the rules the checkpoint's layers and heads. As in training, a flag that contradicts them is refused."""
    dimensions = {
        "num_layers": checkpoint.text.count("num_hidden_layers"),
        "num_attention_heads": checkpoint.text.count("num_attention_heads"),
        "num_query_groups": checkpoint.text.count("num_key_value_heads", "num_attention_heads"),
        "num_experts": checkpoint.text.count("num_experts", "num_local_experts", default=0),
    }
    Spelling.of_arguments(args).refuse(
        Refusal(name, getattr(args, name), f"but the checkpoint in {{hf_model}} has {count}", "drop it, or its recipe")
        for name, count in dimensions.items()
        if getattr(args, name) not in (None, count)
    )
    vars(args).update(dimensions, group_query_attention=True)
    args.moe_ffn_hidden_size = checkpoint.text.count("moe_intermediate_size", default=0)
    args.linear_num_key_heads = checkpoint.text.count("linear_num_key_heads", default=0)
    if args.moe_router_load_balancing_type in (None, "aux_loss", ["aux_loss"]):
        args.moe_router_load_balancing_type = "none"  # transformers' loss takes its place, for each sample by itself


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="megatron-dhp check",
        usage="%(prog)s [--world-size N] [--dhp-config RECIPE]... FLAGS...",
        description="Apply the start-up rules to a launch script's flags and recipes. Flags that bear on no rule are "
        "passed over. Exits with 0, or with 2 and the reasons.",
        epilog=f"shipped recipes: {', '.join(shipped_recipes())}",
        allow_abbrev=False,
    )
    parser.add_argument("--world-size", type=int, metavar="N", help="the number of ranks of the job")
    parser.add_argument("--hf-model", metavar="NAME_OR_DIR", help="the checkpoint that pretrain_vlm.py starts from")
    for part in ("encoder", "projector", "language-model"):
        parser.add_argument(f"--freeze-{part}", action="store_true", help="as in pretrain_vlm.py")
    parser.add_argument("--random-init", action="store_true", help="as in pretrain_vlm.py")
    add_data_arguments(add_lora_arguments(add_fine_tuning_arguments(add_recipe_argument(add_dhp_arguments(parser)))))
    megatron = parser.add_argument_group("Megatron's flags that bear on a rule")
    for name in (
        "tensor-model-parallel-size",
        "pipeline-model-parallel-size",
        "context-parallel-size",
        "expert-model-parallel-size",
        "expert-tensor-parallel-size",
        "tensor-parallel-num-weight-shards",
        "num-layers",
        "num-attention-heads",
        "num-query-groups",
        "seq-length",
        "num-experts",
        "micro-batch-size",
        *("train-iters", "train-samples", "lr-decay-samples", "lr-warmup-samples", "save-retain-interval"),
    ):
        megatron.add_argument(f"--{name}", type=int, metavar="N")
    for name in ("group-query-attention", "sft", "use-varlen-dataset", "no-save-optim", "recompute-activations"):
        megatron.add_argument(f"--{name}", action="store_true")
    megatron.add_argument("--reset-attention-mask", action="store_true")
    megatron.add_argument("--moe-aux-loss-coeff", nargs="+", type=float, metavar="WEIGHT")
    for name in ("hidden-dropout", "moe-z-loss-coeff", "moe-input-jitter-eps"):
        megatron.add_argument(f"--{name}", type=float, metavar="VALUE")
    megatron.add_argument("--step-batch-size-schedule", metavar="SCHEDULE")
    megatron.add_argument("--skip-train", action="store_true")
    megatron.add_argument("--recompute-granularity", metavar="KIND")
    megatron.add_argument("--save", metavar="DIR")
    megatron.add_argument("--ckpt-format", metavar="NAME")
    megatron.add_argument("--moe-shared-expert-overlap", action="store_true")
    megatron.add_argument("--cp-comm-type", nargs="+", metavar="TYPE")
    megatron.add_argument("--hierarchical-context-parallel-sizes", nargs="+", type=int, metavar="N")
    megatron.add_argument("--transformer-impl", default="transformer_engine", metavar="NAME")
    megatron.add_argument("--context-parallel-algo", metavar="NAME", help="MindSpeed's")
    for name in sorted({name for name, _ in UNSUPPORTED_CHOICES}):
        megatron.add_argument(flag(name), nargs="+", metavar="NAME")
    for feature in (*UNSUPPORTED, *UNSUPPORTED_IN_SCRIPTS):
        if feature.kind is bool:
            megatron.add_argument(feature.flag, dest=feature.name, action="store_true")
        else:
            megatron.add_argument(feature.flag, dest=feature.name, type=feature.kind, metavar="VALUE")
    return parser


def _refuse_misspelt(parser: argparse.ArgumentParser, others: Sequence[str]) -> None:
    ours = [option for option in parser._option_string_actions if option.startswith("--dhp")]
    for word in others:
        if word.startswith("--dhp"):
            given = word.partition("=")[0]
            nearest = difflib.get_close_matches(given, ours, n=1, cutoff=0)[0]
            raise DHPError(f"{given} is not a flag of DHP: the nearest is {nearest}.")
