"""One rank's DHP state for a run, under any host: its pool, the planning problem and the sources of steps."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import replace
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.utils import get_attr_wrapped_model, get_model_config

from megatron_dhp.batch.steps import StepPlanner, StepSource
from megatron_dhp.config.dhp import DHPConfig
from megatron_dhp.config.rules import validate
from megatron_dhp.data.courier import Courier
from megatron_dhp.engine import sizing
from megatron_dhp.engine.agreement import Agreement
from megatron_dhp.engine.probe import attention_modules, probe_attention
from megatron_dhp.engine.problem import pose_problem
from megatron_dhp.engine.step_log import StepLog, StepRecord, describe_problem
from megatron_dhp.errors import DHPError
from megatron_dhp.mcore.attention import follow_planned_positions
from megatron_dhp.mcore.experts import adopt_experts, expert_warnings
from megatron_dhp.mcore.patching import Patches
from megatron_dhp.planner import CostModel, ModelShape, Problem, check_fit
from megatron_dhp.runtime.groups import RankPool
from megatron_dhp.runtime.kernels import BlockKernel, select_kernel


class Session:
    """Made by every rank right after the host's own groups. `start` follows once model and data exist."""

    problem: Problem
    kernel: BlockKernel

    def __init__(self, config: DHPConfig, dp_cp_group: Any, device: torch.device, timeout: timedelta | None) -> None:
        self.config, self.device = config, device
        self.agreement = Agreement(timeout)
        pools = self.agreement.gather(tuple(sorted(dist.get_process_group_ranks(dp_cp_group))))
        self.pool = RankPool.create(sorted(set(pools)), device=device, timeout=timeout)
        self.log = StepLog(config.step_log)
        self.sources: dict[str, StepSource] = {}  # by split; the host adds them before `start`
        self.shape: ModelShape | None = None  # set it before `start` if the model is more than its config says
        self.longest_sample: int | None = None  # in tokens, for sources that know no sizes beforehand
        self.optimizer: Any = None  # Megatron's; set it before `start`, so that state which it holds counts once
        self.adopt_model: Callable[[Any], None] | None = None  # a host's own preparation of each language model
        self.adjust_cost: Callable[[CostModel], CostModel] | None = None  # the user's say in the costs
        self.last_step: StepRecord | None = None  # the training step that the host has yet to log
        self.batch: dict[str, Any] | None = None  # the micro-batch whose forward step is running
        self.started = False
        self._timeout, self._patches = timeout, Patches("Megatron")
        self._courier: Courier | None = None

    @property
    def courier(self) -> Courier:
        """For `LookaheadSteps`. The first use makes its group, so every rank must ask for it at the same point."""
        if self._courier is None:
            self._courier = Courier(self.device, self._timeout)
        return self._courier

    def start(self, model: Sequence[Any], forward_step: Callable[..., Any] | None = None) -> None:
        """Check the built model, size the problem, prove the attention and open the sources. Safe to repeat."""
        if self.started:
            return
        self.started = True
        config = get_model_config(model[0])
        language_models = [_language_model(chunk) for chunk in model]
        modules = self.agreement.together(lambda: self._adopt(config, language_models))
        shape = self.shape or sizing.model_shape(config, language_models[0].vocab_size)
        self.problem, notes = pose_problem(self, model, config, shape, forward_step)
        if self.adjust_cost is not None:
            self.problem = replace(self.problem, cost=self.adjust_cost(self.problem.cost))
            notes = [*notes, "costs: adjusted by the script"]
        finding = probe_attention(modules, config, self.problem, self.pool, self.kernel)
        self.agreement.together(lambda: self._open(finding, language_models[0]))
        self.log.say(
            *describe_problem(self.problem, self.pool.global_ranks, self.config.solver),
            *notes,
            *expert_warnings(config),
            f"attention kernel: {self.kernel.name}",
            "probe: in every layer, a token on one rank reaches the outputs on the others"
            if self.pool.size > 1
            else "probe: every layer's attention is causal; the pool has no other rank to reach",
        )

    def close(self) -> None:
        for source in self.sources.values():
            source.close()
        if self._courier is not None:
            self._courier.close()
        self._patches.undo()

    def _adopt(self, config: Any, language_models: Sequence[Any]) -> Sequence[torch.nn.Module]:
        validate(config, replace(self.config, enabled=True))  # a config built in code has met no flag's check
        if not config.calculate_per_token_loss:
            raise DHPError(
                "the model's config has calculate_per_token_loss=False, so a token's weight would depend on the "
                "plan: set it to True."
            )
        config.variable_seq_lengths = True  # pipeline stages then exchange each micro-batch's shape
        self.kernel = select_kernel(
            self.config.kernel,
            device=self.device,
            dtype=config.params_dtype,
            head_dim=config.kv_channels,
            deterministic=config.deterministic_mode,
        )
        for language_model in language_models:
            follow_planned_positions(language_model)
            if self.adopt_model is not None:
                self.adopt_model(language_model)
        adopt_experts(config, language_models, self._patches)
        return attention_modules([language_model.decoder for language_model in language_models])

    def _open(self, finding: str | None, language_model: Any) -> None:
        if finding is not None:
            raise DHPError(finding)
        groups = language_model.pg_collection
        planner = StepPlanner(
            problem=self.problem,
            solver=self.config.solver,
            rank=self.pool.rank,
            tp_rank=groups.tp.rank(),
            tp_size=groups.tp.size(),
            first_stage=groups.pp.rank() == 0,
        )
        widest = self.problem.static_degree or self.problem.degrees()[-1]
        for size, name in self.largest_samples(self.problem, widest):
            check_fit(self.problem, size[None], self.config.solver, [name])
        for source in self.sources.values():
            source.open(planner)
        self.log.open()

    def largest_samples(self, problem: Problem, degree: int) -> list[tuple[np.ndarray, str]]:
        return list(filter(None, (source.largest(problem, degree) for source in self.sources.values())))


def _language_model(chunk: Any) -> Any:
    """The `GPTModel` inside the host's wrappers, or inside a multimodal model."""
    model = get_attr_wrapped_model(chunk, "set_input_tensor", return_model_obj=True)
    for candidate in itertools.chain([getattr(model, "language_model", None)], model.modules()):
        if hasattr(getattr(candidate, "decoder", None), "layers"):
            return candidate
    raise DHPError(f"{type(model).__name__} has no transformer decoder: DHP trains models built on GPTModel.")
