"""The choice of a kernel, with a stand-in that follows the contract of flash-linear-attention 0.4 and 0.5."""

import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

from megatron_dhp import DHPError
from megatron_dhp.runtime.delta import kernels
from megatron_dhp.runtime.delta.kernels import DeltaWorkload, FlaDeltaKernel
from megatron_dhp.runtime.delta.reference import DeltaReference
from megatron_dhp.runtime.delta.select import select_delta_kernel
from tests.runtime.cases import ACCELERATOR, needs_accelerator
from tests.runtime.delta.test_mixer import CPU, HEADS, worst_errors

WORKLOAD = DeltaWorkload(device=CPU, dtype=torch.bfloat16, heads=HEADS)


def stand_in(flaw=None):
    def chunk_gated_delta_rule(
        q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, cu_seqlens=None, **kwargs
    ):
        if flaw == "refuses":
            raise RuntimeError("Please upgrade Triton")
        assert len(q) == 1 and q.dtype == k.dtype == v.dtype != torch.float32 and cu_seqlens.dtype == torch.long
        runs, shape = len(cu_seqlens) - 1, (v.shape[2], k.shape[3], v.shape[3])
        if initial_state is None or flaw == "ignores the first state":
            initial_state = torch.zeros(runs, *shape)
        assert initial_state.shape == (runs, *shape) and initial_state.dtype == torch.float32
        outputs, states = [], []
        for (begin, end), state in zip(pairwise(cu_seqlens.tolist()), initial_state, strict=True):
            state = states[-1] if states and flaw == "carries the state on" else state
            for query, key, value, decay, rate in zip(
                *(t[0, begin:end].float() for t in (q, k, v, g, beta)), strict=True
            ):
                state = state * decay.exp()[:, None, None]
                error = value - torch.einsum("hk,hkv->hv", key, state)
                state = state + torch.einsum("h,hk,hv->hkv", rate, key, error)
                outputs.append(torch.einsum("hk,hkv->hv", query * scale, state))
            states.append(state)
        final = torch.stack(states)
        final = final.detach() + 0 * final if flaw == "drops the last state's gradient" else final
        return torch.stack(outputs)[None].to(q.dtype), final if output_final_state else None

    def without_packs(q, k, v, g, beta, scale=None, initial_state=None, output_final_state=False, **kwargs):
        raise AssertionError("it would take the pack for one sample")

    return without_packs if flaw == "knows no packs" else chunk_gated_delta_rule


@pytest.fixture
def install(monkeypatch):
    def run(flaw=None):
        module = SimpleNamespace(chunk_gated_delta_rule=stand_in(flaw)) if flaw != "absent" else None
        monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", module)

    monkeypatch.setattr(FlaDeltaKernel, "device_type", "cpu")
    select_delta_kernel.cache_clear()
    yield run
    select_delta_kernel.cache_clear()


def test_flash_linear_attention_is_chosen_and_right_in_a_group(install, monkeypatch):
    install()
    choice, reference = select_delta_kernel(WORKLOAD), DeltaReference((40, 3), WORKLOAD)
    assert str(choice) == "flash-linear-attention"
    assert reference.faults(worst_errors(reference, choice.kernel, [0])) == []
    assert reference.faults(worst_errors(reference, choice.kernel, [0, 1, 2])) == []
    assert str(select_delta_kernel(WORKLOAD, only_torch=True)) == "torch"
    monkeypatch.setattr(kernels, "_FLA_MOST_STATES", 1)
    monkeypatch.setattr(choice.kernel, "_rule", None)
    assert reference.faults(worst_errors(reference, choice.kernel, [0])) == []


@pytest.mark.parametrize(
    ("flaw", "changes", "reason"),
    [
        ("absent", {}, "did not load"),
        ("refuses", {}, "Please upgrade Triton"),
        ("knows no packs", {}, "needs the parameter cu_seqlens"),
        ("ignores the first state", {}, "out is off"),
        ("carries the state on", {}, "out is off"),
        ("drops the last state's gradient", {}, "dk is off"),
        (None, {"dtype": torch.float32}, "takes only bfloat16"),
        (None, {"deterministic": True}, "not deterministic"),
        (None, {"heads": replace(HEADS, key_heads=1, value_heads=1, key_dim=257, value_dim=1)}, "at most 256"),
    ],
)
def test_it_is_passed_over_with_the_reason(install, flaw, changes, reason):
    install(flaw)
    choice = select_delta_kernel(replace(WORKLOAD, **changes))
    assert choice.kernel.name == "torch" and reason in str(choice)


def test_the_torch_form_has_a_trial_too(install, monkeypatch):
    install("absent")
    monkeypatch.setattr(torch.linalg, "solve_triangular", lambda matrix, identity, **unused: identity + 0 * matrix)
    with pytest.raises(DHPError, match="torch failed its trial"):
        select_delta_kernel(WORKLOAD)


@needs_accelerator
def test_on_the_device():
    heads = replace(HEADS, key_dim=128, value_dim=128)
    workload = DeltaWorkload(device=ACCELERATOR, dtype=torch.bfloat16, heads=heads)
    assert "is off" not in str(select_delta_kernel(workload))
