"""Sizes in, a plan out. Nothing here imports torch."""

from megatron_dhp.planner.activations import activation_bytes_per_token
from megatron_dhp.planner.cost import CostModel, estimate_cost
from megatron_dhp.planner.devices import DEVICES, match_device
from megatron_dhp.planner.load import smallest_budget
from megatron_dhp.planner.plan import Group, Plan
from megatron_dhp.planner.problem import Problem
from megatron_dhp.planner.shapes import ModelShape, VisionShape
from megatron_dhp.planner.sizes import SampleSize, SizeTable
from megatron_dhp.planner.solvers import SOLVERS, check_fit, check_plan, solve
from megatron_dhp.planner.timing import bound_seconds, group_seconds, step_seconds

__all__ = [
    "DEVICES",
    "SOLVERS",
    "CostModel",
    "Group",
    "ModelShape",
    "Plan",
    "Problem",
    "SampleSize",
    "SizeTable",
    "VisionShape",
    "activation_bytes_per_token",
    "bound_seconds",
    "check_fit",
    "check_plan",
    "estimate_cost",
    "group_seconds",
    "match_device",
    "smallest_budget",
    "solve",
    "step_seconds",
]
