"""Observers that run inside a rank, beside the real training loop."""

import contextlib
import functools
import itertools
import os
from pathlib import Path

import torch

from tests import recomputing


def _gather_gradient_shards(chunk):
    """The distributed optimizer leaves a rank with its own part of each bucket's sum."""
    for buffer in chunk.buffers if chunk.ddp_config.use_distributed_optimizer else ():
        group = buffer.data_parallel_group
        for bucket in buffer.buckets:
            shards = list(bucket.grad_data.chunk(group.size()))
            torch.distributed.all_gather(shards, shards[group.rank()].clone(), group=group)


def first_gradients(expected_file, least_norm=1e-6):
    """For each parameter of the rank, the error of its first gradient relative to the reference's size."""
    from megatron.core.utils import unwrap_model
    from megatron.training import training

    from megatron_dhp.models.weights import fill_parameters, named_parameters

    errors, finalize = {}, training.finalize_model_grads
    expected = torch.load(expected_file)

    def read(name, shape, expert=None):
        return expected.get(name, torch.full(shape, torch.nan))[... if expert is None else expert]

    def compare(chunks, *args, **kwargs):
        finalize(chunks, *args, **kwargs)
        for chunk in [] if errors else chunks:
            _gather_gradient_shards(chunk)
            model = unwrap_model(chunk)
            weights = {name: parameter.detach().clone() for name, parameter in named_parameters(model)}
            # The loader cuts the reference's gradients as it cuts weights. A wrong cut would already fail the loss.
            fill_parameters(model, read)
            for name, parameter in named_parameters(model):
                if parameter.requires_grad:
                    errors[name] = ((parameter.main_grad - parameter).norm() / (parameter.norm() + least_norm)).item()
                parameter.data.copy_(weights[name])

    training.finalize_model_grads = compare
    return errors


def _around(owner, name, before=None, after=None):
    original = getattr(owner, name)

    @functools.wraps(original)
    def wrapper(*args, **kwargs):
        if before:
            before(*args, **kwargs)
        result = original(*args, **kwargs)
        if after:
            after(result, *args, **kwargs)
        return result

    setattr(owner, name, wrapper)


def rotary_dtypes():
    from megatron_dhp.families.qwen3_vl.tower import Qwen3VLTower

    seen = set()
    _around(Qwen3VLTower, "forward", lambda tower, *a: seen.update(str(buffer.dtype) for buffer in tower.buffers()))
    return seen


def scripted_plans(plans, decode_log):
    """Plays `plans` in turn in place of the solver. A group is (ranks, samples from longest to shortest[, a2a])."""
    from megatron.core import parallel_state
    from megatron.core.parallel_state import get_context_parallel_group
    from megatron.core.transformer.attention import Attention
    from megatron.training import training

    from megatron_dhp.data import corpus
    from megatron_dhp.models.vlm import VisionLanguageModel
    from megatron_dhp.planner import Group, Plan, units

    script, current = itertools.cycle(enumerate(plans)), {}

    def solve(problem, sizes, solver, names):
        current["step"], plan = next(script)
        order = (-sizes.tokens).argsort(kind="stable")
        plan = Plan([[Group(ranks, order[list(samples)], *a2a) for ranks, samples, *a2a in batch] for batch in plan])
        return recomputing.varied(plan, problem) if problem.may_recompute else plan

    def note_decoded(self, index, frames):
        with open(decode_log, "a") as log:
            log.write("".join(f"{current['step']} {index} {frame}\n" for frame in frames))

    def note_getters(model, *args, packed_seq_params, **kwargs):
        group = packed_seq_params.cp_group
        levels = [level.size() for level in parallel_state.get_hierarchical_context_parallel_groups()]
        seen["inside"].append(
            get_context_parallel_group() is group
            and parallel_state.get_context_parallel_world_size() == group.size()
            and parallel_state.get_context_parallel_rank() == group.rank()
            and levels == [group.a2a, group.ring]
        )

    def note_format(attention, *args, packed_seq_params, **kwargs):
        seen["formats"].add(packed_seq_params.qkv_format)

    seen = {"inside": [], "outside": set(), "formats": set(), "second passes": recomputing.second_passes()}
    _around(Attention, "forward", note_format)
    units.solve = solve
    _around(corpus.Corpus, "decode", note_decoded)
    _around(VisionLanguageModel, "forward", note_getters)
    _around(training, "train_step", lambda *a, **k: seen["outside"].add(get_context_parallel_group().size()))
    return seen


def counts():
    """The (start, count, digest) of every run of the schedule, and Megatron's own totals after each step."""
    from megatron.training import global_vars, training

    from megatron_dhp.data.corpus_steps import CorpusSteps

    seen = {"asked": [], "samples": [], "operations": []}

    def note_totals(*args, **kwargs):
        state = global_vars.get_train_state()
        seen["samples"].append(state.consumed_train_samples)
        seen["operations"].append(state.num_floating_point_operations_so_far)

    _around(
        CorpusSteps, "step", after=lambda step, self, start, count: seen["asked"].append((start, count, step.digest))
    )
    _around(training, "training_log", note_totals)
    return seen


def resources():
    """Resident bytes, threads, open files and process groups, after each step."""
    from megatron.training import training
    from torch.distributed import distributed_c10d

    seen = []

    def note(*args, **kwargs):
        pages = int(Path("/proc/self/statm").read_text().split()[1])
        threads, files = (len(os.listdir(f"/proc/self/{kind}")) for kind in ("task", "fd"))
        seen.append((pages * os.sysconf("SC_PAGESIZE"), threads, files, len(distributed_c10d._world.pg_map)))

    _around(training, "training_log", note)
    return seen


def traffic():
    """Everything that the rank asks of torch.distributed from start-up to the last step."""
    from megatron.training import training

    from tests.runtime.traffic import record

    recording = contextlib.ExitStack()
    _around(training, "train", after=lambda *a, **k: recording.close())
    return recording.enter_context(record())


def silence_the_ring():
    from megatron_dhp.runtime.groups import GroupView
    from megatron_dhp.runtime.transport import Transfer

    def exchange(self, sends, receives):
        for tensor in receives.values():
            tensor.zero_()
        return Transfer()

    GroupView.exchange = exchange


def another_solver_on_rank_1():
    from megatron_dhp.planner import Group, Plan, units

    if os.environ["RANK"] == "1":
        units.solve = lambda problem, sizes, *a: Plan([[Group((1, 0), [i])] for i in range(len(sizes))])


def fault_in_planning_on_rank_1():
    from megatron_dhp.planner import units

    if os.environ["RANK"] == "1":
        units.solve = lambda *a: 1 / 0


def break_file_after_indexing(path):
    from megatron.training import training

    def truncate(*args, **kwargs):
        Path(path).write_bytes(b"no longer a video")
        torch.distributed.barrier()

    _around(training, "setup_model_and_optimizer", truncate)


def infinite_losses(length):
    """The decoder's output is infinite on every masked row, and in the samples of this many tokens."""
    from megatron.core.transformer.transformer_block import TransformerBlock

    from megatron_dhp.mcore.device_batch import require_batch

    forward = TransformerBlock.forward

    def spoil(self, *args, **kwargs):
        if not self.post_process:
            return forward(self, *args, **kwargs)
        batch = require_batch()
        sequences = batch.pack.sequences
        spoilt = (batch.loss_mask == 0) | (sequences.tokens[sequences.of_row] == length)
        return forward(self, *args, **kwargs) + torch.where(spoilt.T[..., None], torch.inf, 0)

    TransformerBlock.forward = spoil


def no_group_may_exist():
    torch.distributed.init_process_group = lambda *a, **k: 1 / 0


def room_for_adam():
    """The bytes that a token budget would set aside, at start-up."""
    from megatron_dhp.engine import startup
    from megatron_dhp.engine.memory import optimizer_bytes_to_come

    seen = {}
    _around(
        startup, "least_memory", lambda model, job: seen.update(bytes=optimizer_bytes_to_come(model, job.pool.size))
    )
    return seen
