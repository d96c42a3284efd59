"""Makes a training job recompute by plan whatever its memory, so that parity tests cover it under every layout."""

from dataclasses import replace

AUTO = "--dhp-recompute auto"


def varied(plan, problem):
    """The plan with counts that differ from group to group, and with every other long ring as one exchange."""
    assert problem.may_recompute, "this job does not plan its recompute"

    def vary(group, number, place):
        turn = 1 + 2 * number + (0 if problem.lock_step else 3 * place)
        one_exchange = group.ring > 2 and (number + len(group.samples)) % 2 == 1
        return replace(group, recompute=turn % (problem.layers + 1), one_exchange=one_exchange)

    batches = enumerate(plan.micro_batches)
    return replace(plan, micro_batches=[[vary(g, n, place) for place, g in enumerate(groups)] for n, groups in batches])


def vary_recompute():
    """An observer. Groups stay those of a job that recomputes nothing. It returns a list of the second passes."""
    from megatron_dhp.planner import units

    solve = units.solve
    units.solve = lambda problem, *args: varied(solve(replace(problem, may_recompute=False), *args), problem)
    return second_passes()


def second_passes():
    from megatron_dhp.runtime.attention import KeptAttention

    passes, take = [], KeptAttention._take

    def spy(self, pack):
        passes.extend([pack.group.size()] if (taken := take(self, pack)) else [])
        return taken

    KeptAttention._take = spy
    return passes
