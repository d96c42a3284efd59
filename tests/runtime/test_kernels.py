"""Choosing a kernel, torch's CUDA schemas, and the fused merge."""

import functools
import os
import subprocess
import sys
import weakref
from types import SimpleNamespace

import pytest
import torch

from megatron_dhp import DHPError
from megatron_dhp.config.dhp import KERNEL_NAMES
from megatron_dhp.runtime.attention import AttentionPack, packed_attention
from megatron_dhp.runtime.kernels import select, select_kernel, trial
from megatron_dhp.runtime.kernels.ascend import AscendKernel
from megatron_dhp.runtime.kernels.base import UnfitError, Workload
from megatron_dhp.runtime.kernels.cudnn import TorchCudnnKernel, _round_size
from megatron_dhp.runtime.kernels.dense import EfficientKernel
from megatron_dhp.runtime.kernels.flash import TorchFlashKernel
from megatron_dhp.runtime.kernels.vendor import VendorFunction
from megatron_dhp.runtime.layout import PackLayout
from megatron_dhp.tools.verify.stand_ins import cut_off_pool
from tests.runtime import doubles
from tests.runtime.cases import ACCELERATOR, CPU, MANY_SHORT, needs_accelerator

FLASH2, FLASH3 = doubles.flash2_modules(), doubles.flash3_modules(released=True)
TE = doubles.te_modules(recent=True)


@pytest.fixture
def choose(monkeypatch):
    """`select_kernel` on an imagined GPU that has just these packages."""
    kinds = [doubles.on_cpu(kind) for kind in select.FASTEST_FIRST if kind.device_type == "cuda"]
    monkeypatch.setattr(select, "FASTEST_FIRST", kinds)
    monkeypatch.setattr(select, "_select", select._select.__wrapped__)
    for _, modules in doubles.ADAPTERS.values():
        for name in modules():
            monkeypatch.setitem(sys.modules, name, None)

    def choose(modules, capability=(9, 0), name="auto", dtype=torch.bfloat16, head_dim=16, **options):
        doubles.install(monkeypatch, modules, capability)
        return select_kernel(name, device=CPU, dtype=dtype, head_dim=head_dim, **options).name

    return choose


def test_names_and_layout_need_no_torch():
    code = "import sys, megatron_dhp.runtime.layout; from megatron_dhp.config.dhp import KERNEL_NAMES; "
    subprocess.run([sys.executable, "-c", code + "sys.exit('torch' in sys.modules)"], check=True, timeout=60)
    assert ("auto", *(kind.name for kind in select.FASTEST_FIRST)) == KERNEL_NAMES


@pytest.mark.parametrize(
    ("expected", "modules", "options"),
    [
        ("torch-flash", {}, {"capability": (8, 0)}),
        ("torch-flash", {}, {"deterministic": True}),
        ("torch-cudnn", FLASH2, {}),
        ("flash3", FLASH2 | FLASH3 | TE, {}),
        ("te", FLASH2 | TE, {}),
        ("te", FLASH2 | FLASH3 | TE, {"capability": (10, 0)}),
        ("flash2", FLASH2 | FLASH3 | TE, {"capability": (8, 0)}),
        ("te", FLASH2 | TE, {"capability": (8, 0), "name": "te"}),
        ("torch-flash", TE, {"capability": (12, 0)}),
        ("torch-cudnn", doubles.te_modules(recent=False, cudnn=(9, 5, 1)), {"capability": (10, 0)}),
        ("torch-cudnn", doubles.te_modules(recent=True, cudnn=(9, 17, 1)), {}),
        ("te", doubles.te_modules(recent=True, cudnn=(9, 17, 1)), {"capability": (10, 0)}),
        ("torch-flash", doubles.te_modules(recent=True, cudnn=(9, 24, 0)), {"deterministic": True}),
        ("torch-flash", doubles.te_modules(recent=False, cudnn=(9, 25, 0)), {"deterministic": True}),
        ("te", doubles.te_modules(recent=True, cudnn=(9, 25, 0)), {"deterministic": True}),
        ("torch-efficient", FLASH2 | FLASH3 | TE, {"dtype": torch.float32}),
        ("torch-efficient", FLASH2, {"capability": (7, 0), "dtype": torch.float16}),
        ("torch-efficient", FLASH2, {"head_dim": 320}),
    ],
)
def test_the_fastest_kernel_that_fits_is_chosen(choose, expected, modules, options):
    assert choose(modules, **options) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "flash"}, "'flash' is unknown; use one of auto, flash3"),
        ({"name": "flash2"}, "needs flash-attn 2.7 or newer"),
        ({"name": "torch-flash", "dtype": torch.float32}, "takes only bfloat16, float16"),
        ({"name": "torch-cudnn", "deterministic": True}, "no deterministic backward"),
        ({"head_dim": 12}, "head size 12 .* multiple of 8"),
    ],
)
def test_an_unfit_kernel_is_refused_with_the_reason(choose, options, message):
    with pytest.raises(DHPError, match=message):
        choose({}, **options)


def test_naming_transformer_engine_does_not_get_past_a_faulty_cudnn(choose):
    with pytest.raises(DHPError, match=r"te needs cuDNN 9\.18 or newer on Hopper"):
        choose(doubles.te_modules(recent=True, cudnn=(9, 17, 1)), name="te")


def test_ascend_is_asked_for_determinism(monkeypatch):
    doubles.install(monkeypatch, doubles.npu_modules(deterministic=True))
    kernel = doubles.on_cpu(AscendKernel)(Workload(device=CPU, dtype=torch.float32, head_dim=16, deterministic=True))
    assert trial.trial_faults(kernel) == [] and not torch.are_deterministic_algorithms_enabled()


def test_a_kernel_for_another_device_is_refused():
    with pytest.raises(DHPError, match="npu runs on npu only"):
        select_kernel("npu", device=CPU, dtype=torch.float32, head_dim=16)


@pytest.mark.parametrize("change", [{"is_causal": False}, {"softmax_scale": None}, {"sequed_k": 0, "moved": 0}])
def test_a_release_that_silently_differs_fails_its_trial(choose, caplog, change):
    modules = doubles.flash3_modules(released=False)
    operator = modules["flash_attn_3.flash_attn_interface"]["_flash_attn_backward"]
    changed = modules["flash_attn_3.flash_attn_interface"]["_flash_attn_backward"] = lambda **a: operator(**a | change)
    changed._init_fn = operator._init_fn
    assert choose(modules) == "torch-cudnn"
    assert "flash3 failed its trial" in caplog.text
    with pytest.raises(DHPError, match="flash3 failed its trial"):
        choose(modules, name="flash3")


def test_a_backward_that_reads_an_uncleared_workspace_fails_its_trial(choose, monkeypatch, caplog):
    """Only in an unmasked block, and right as long as the memory that it is given is fresh."""
    modules, workspace = doubles.te_modules(recent=True), torch.zeros(2, dtype=torch.uint8)
    fused = modules["transformer_engine.pytorch.cpp_extensions.fused_attn"]

    @functools.wraps(backward := fused["fused_attn_bwd"])
    def faulty(**arguments):
        dq, dk, *rest = backward(**arguments)
        return dq, dk + workspace.view(dk.dtype) if arguments["attn_mask_type"] == "padding" else dk, *rest

    fused["fused_attn_bwd"] = faulty
    assert choose(modules) == "te"
    monkeypatch.setattr(trial, "fill_free_memory", lambda device, byte: workspace.fill_(byte))
    assert choose(modules) == "torch-cudnn" and "te failed its trial and is not used: dk is off by inf" in caplog.text
    assert not workspace.any(), "training should not inherit the NaN"


def test_every_free_block_of_the_device_is_asked_for_at_once(monkeypatch):
    """Against the documented form of `torch.cuda.memory_snapshot`."""
    megabyte, asked, alive = 2**20, [], weakref.WeakSet()

    def segment(device, kind, *sizes):
        blocks = [{"size": abs(size), "state": "inactive" if size > 0 else "active_allocated"} for size in sizes]
        return {"device": device, "segment_type": kind, "blocks": blocks}

    def full(shape, byte, dtype, device):
        asked.append((*shape, byte, len(alive)))
        alive.add(tensor := torch.empty(0))
        return tensor

    snapshot = [segment(1, "large", -7, 90 * megabyte, -9, 3 * megabyte), segment(1, "small", -512, megabyte + 1024)]
    allocator = SimpleNamespace(memory_snapshot=lambda: [*snapshot, segment(0, "large", 5)], empty_cache=lambda: None)
    monkeypatch.setattr(trial, "torch", SimpleNamespace(cuda=allocator, full=full, uint8=torch.uint8))
    trial.fill_free_memory(torch.device("cuda", 1), 0xFF)
    sizes = [90 * megabyte, 64 * megabyte, 3 * megabyte, *[megabyte] * 9, 1024]
    assert asked == [(size, 0xFF, earlier) for earlier, size in enumerate(sizes)] and not alive


@needs_accelerator
@pytest.mark.parametrize("size", [100, 3_000_000])
def test_the_next_allocation_holds_nan(size):
    trial.fill_free_memory(ACCELERATOR, 0xFF)
    assert torch.empty(size, device=ACCELERATOR).isnan().all()


def test_choosing_leaves_the_random_generator_alone():
    state = torch.get_rng_state()
    with torch.inference_mode():
        assert select_kernel(device=CPU, dtype=torch.float32, head_dim=24).name == "cpu"
    assert torch.equal(torch.get_rng_state(), state)


def test_the_signature_of_a_real_custom_op_is_found():
    @torch.library.custom_op("dhp_test::shift", mutates_args=())
    def shift(x: torch.Tensor, unused: torch.Tensor | None, by: int = 0) -> torch.Tensor:
        return x + by

    assert VendorFunction(shift)(x=torch.ones(1), by=2).item() == 3


@pytest.mark.parametrize("keyword", [{"softcap": 30.0}, {"softcap": None}, {"window_size_left": -1}])
def test_a_keyword_that_the_vendor_lacks_is_never_dropped(keyword):
    def attend(q, is_causal=False, **ignored):
        return q, is_causal

    function = VendorFunction(attend, renamed={"causal": "is_causal"}, implied={"softcap": 0.0})
    assert function(q=1, causal=True, softcap=0.0) == (1, True)
    with pytest.raises(UnfitError, match=f"needs the parameter {next(iter(keyword))}, which the installed attend"):
        function(q=1, **keyword)


def test_a_release_without_a_parameter_is_passed_over(choose):
    """The trial could not tell that this backward has no deterministic mode."""
    modules = doubles.flash3_modules(released=True)
    backward = modules["flash_attn_interface"]["_flash_attn_backward"]
    kept = [each for each in backward.__signature__.parameters.values() if each.name != "deterministic"]
    backward.__signature__ = backward.__signature__.replace(parameters=kept)
    assert choose(modules, deterministic=True) == "torch-flash"
    with pytest.raises(DHPError, match="flash3 needs the parameter deterministic"):
        choose(modules, name="flash3", deterministic=True)


@pytest.mark.parametrize(
    ("kind", "dtype"),
    [(TorchFlashKernel, torch.bfloat16), (TorchCudnnKernel, torch.float16), (EfficientKernel, torch.float32)],
)
@pytest.mark.parametrize(("a2a", "ring", "one_exchange"), [(1, 1, False), (2, 3, False), (2, 3, True)])
def test_cuda_calls_fit_torchs_schemas_and_read_no_value(monkeypatch, kind, dtype, a2a, ring, one_exchange):
    """Meta tensors have shapes but no values, so a read by the host raises."""
    meta, size = torch.device("meta"), a2a * ring
    doubles.install(monkeypatch, {})
    monkeypatch.setattr(kind, "device_type", "meta")
    kernel = kind(Workload(device=meta, dtype=dtype, head_dim=64)).for_small_blocks()
    layout = PackLayout((*MANY_SHORT, 1700), size, size // 2, 8)
    pack = AttentionPack(layout, cut_off_pool(size // 2, size, meta).view(range(size), a2a), one_exchange)
    qkv = [torch.empty(layout.rows, heads, 64, dtype=dtype, device=meta, requires_grad=True) for heads in (8, 2, 2)]
    out = packed_attention(*qkv, pack, kernel=kernel)
    results = [out, *torch.autograd.grad(out, qkv, torch.empty_like(out))]
    assert [(t.shape, t.dtype) for t in results] == [(t.shape, dtype) for t in (qkv[0], *qkv)]


def test_cudnn_meets_few_shapes_and_gets_most_rows():
    cores = {rows: _round_size(rows) for rows in range(4096, 131072)}
    assert len(set(cores.values())) == 80 and all(0.94 * rows < core <= rows for rows, core in cores.items())


FUSED_MERGE_SCRIPT = """
import torch
from megatron_dhp.runtime.merge_triton import fold_
for rows in (None, torch.tensor([36, 0, 5])):
    at = slice(None) if rows is None else rows
    total, lse = torch.randn(37, 3, 40), torch.randn(3, 37) * 60
    part, part_lse = torch.randn_like(total[at]).half(), torch.randn(len(total[at]), 3).T * 60
    merged, merged_lse, added = total.clone(), lse.clone(), total.clone()
    merged_lse[:, at] = torch.stack([lse[:, at], part_lse]).logsumexp(0)
    weights = torch.stack([lse[:, at], part_lse]).softmax(0).mT[..., None]
    merged[at] = weights[0] * total[at] + weights[1] * part
    fold_(added, part, rows, None, None)
    torch.testing.assert_close(added, total.index_add(0, torch.arange(37)[at], part.float()))
    fold_(total, part, rows, lse, part_lse)
    torch.testing.assert_close((total, lse), (merged, merged_lse))
"""


def test_the_fused_merge_in_tritons_interpreter():
    pytest.importorskip("triton")
    environment = os.environ | {"TRITON_INTERPRET": "1"}
    subprocess.run([sys.executable, "-c", FUSED_MERGE_SCRIPT], env=environment, check=True, timeout=120)
