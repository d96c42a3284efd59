"""Planning of passes without gradients, which cost less and keep no layer's activations."""

from dataclasses import replace

from megatron_dhp.batch.steps import StepPlanner
from megatron_dhp.engine.step import Engine
from megatron_dhp.planner.forward_only import forward_only_problem


def scoring_planner(engine: Engine, tokens: int | None = None) -> StepPlanner:
    """It can place whatever the engine's own planner can, unless `tokens` is a smaller budget."""
    return replace(engine.planner, problem=forward_only_problem(engine.planner.problem, engine.shape, tokens))
