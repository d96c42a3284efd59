"""A contender's setting in words, and as the flags that launch it."""

import math

from megatron_dhp.planner import SizeTable
from megatron_dhp.planner.builder import BudgetOrigin
from megatron_dhp.planner.layer_split import stage_layout
from megatron_dhp.planner.load import patch_charges, round_up
from megatron_dhp.tools.jobs import Job
from megatron_dhp.tools.simulate.sides import Sides
from megatron_dhp.tools.tuning import Contender


def describe_setting(result: Contender) -> str:
    setup, problem = result.job.setup, result.job.problem
    recomputed = [f"{count} layer{'s' * (count > 1)}"] if (count := setup.recomputed_layers) else []
    recomputed += ["by plan"] if any(group.recompute for plan in result.plans for group in plan.groups()) else []
    recomputed += ["encoder"] if setup.recomputes_encoder else []
    words = [f"TP {setup.tensor_parallel}", result.layout(), f"recompute {' and '.join(recomputed) or 'none'}"]
    if problem.pipeline_stages > 1:
        words.append(f"stages {'+'.join(map(str, problem.stage_layers))}")
    return "; ".join(filter(None, words))


def dhp_flags(result: Contender, sides: Sides, profile: str | None) -> list[str]:
    """The flags with which training poses this contender's problem."""
    job, flags = result.job, ["--dhp"]
    if sides.budget_origin in (BudgetOrigin.MEASURED, BudgetOrigin.ESTIMATED):  # training finds it by itself
        flags += [] if job.problem.most_recompute or job.setup.recomputed_layers else ["--dhp-recompute", "off"]
    else:
        flags += ["--dhp-max-tokens-per-rank", str(job.problem.max_tokens_per_rank)]
        flags += ["--dhp-recompute", "auto"] if job.problem.most_recompute else []
    if profile and sides.trains_with_profile:
        flags += ["--dhp-profile", profile]
    if degree := result.setting.get("degree"):
        flags += ["--dhp-solver", "static", "--dhp-static-degree", str(degree)]
        flags += ["--dhp-a2a-size", str(result.setting["a2a"])] if degree != 1 else []
    return [*flags, *_model_flags(job), *(["--recompute-encoder"] if job.setup.recomputes_encoder else [])]


def megatron_flags(result: Contender, sizes: SizeTable) -> list[str]:
    """The flags of Megatron-LM without DHP, for data of these sizes."""
    problem, setting = result.job.problem, {key: int(value or 0) for key, value in result.setting.items()}
    if degree := setting.get("degree"):
        flags, a2a = ["--sequence-packing-scheduler", "dp_balanced"], setting["a2a"]
        if degree > 1:
            kind = "p2p" if a2a == 1 else "a2a" if a2a == degree else "a2a+p2p"
            flags += ["--context-parallel-size", str(degree), "--cp-comm-type", kind]
        if 1 < a2a < degree:
            flags += ["--hierarchical-context-parallel-sizes", str(a2a), str(degree // a2a)]
    else:
        degree = problem.ranks
        flags = ["--dynamic-context-parallel", "--min-dynamic-context-parallel-size", str(setting["min_degree"])]
    # Its limit counts rows alone, so it must leave room for their patches.
    dearest = 1 + (patch_charges(sizes, problem.cost.tokens_per_patch) / sizes.tokens).max()
    rows, unit = int(setting.get("budget", problem.max_tokens_per_rank) / dearest), 2 * problem.pack_multiple
    rows = max(rows // unit * unit, round_up(math.ceil(sizes.tokens.max() / degree), unit))
    return [*flags, "--max-seqlen-per-dp-cp-rank", str(rows), "--calculate-per-token-loss", *_model_flags(result.job)]


def _model_flags(job: Job) -> list[str]:
    problem, setup, flags = job.problem, job.setup, []
    if setup.tensor_parallel > 1:
        flags += ["--tensor-model-parallel-size", str(setup.tensor_parallel), "--sequence-parallel"]
    if problem.pipeline_stages > 1:
        flags += ["--pipeline-model-parallel-size", str(problem.pipeline_stages)]
        flags += ["--pipeline-model-parallel-layout", stage_layout(problem.stage_layers, problem.virtual_stages)]
    if setup.recomputed_layers:
        method, count = job.own_recompute()
        flags += ["--recompute-granularity", "full", "--recompute-method", method, "--recompute-num-layers", str(count)]
    return flags
