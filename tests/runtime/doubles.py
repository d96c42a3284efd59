"""Strict CPU doubles of vendors' kernels: real attention behind their signatures, layouts, defaults and limits."""

import functools
import inspect
import sys
from itertools import pairwise
from types import ModuleType, SimpleNamespace

import torch

from megatron_dhp.runtime.kernels.ascend import AscendKernel
from megatron_dhp.runtime.kernels.base import Workload
from megatron_dhp.runtime.kernels.cudnn import TorchCudnnKernel
from megatron_dhp.runtime.kernels.dense import EfficientKernel
from megatron_dhp.runtime.kernels.flash import Flash2Kernel, Flash3Kernel, TorchFlashKernel
from megatron_dhp.runtime.kernels.transformer_engine import TransformerEngineKernel

HALVES = (torch.bfloat16, torch.float16)
INT_MAX = 2**31 - 1


def _segments(q, k, v, q_bounds, k_bounds, causal, scale, left=-1, cap=0):
    """Rows, and [H, S, D] tensors in float64 with the masked scores and their slopes, for each segment."""
    assert q.dtype == k.dtype == v.dtype and k.shape == v.shape and q.shape[1] % k.shape[1] == 0
    assert q_bounds[0] == k_bounds[0] == 0 and (q_bounds[-1], k_bounds[-1]) == (len(q), len(k))
    for rows, keys in zip(pairwise(q_bounds), pairwise(k_bounds), strict=True):
        rows, keys = slice(*rows), slice(*keys)
        queries = q[rows].double().transpose(0, 1)
        ks, vs = (t[keys].double().transpose(0, 1).repeat_interleave(q.shape[1] // k.shape[1], 0) for t in (k, v))
        scores = queries @ ks.mT * scale
        assert scores.numel(), "vendors disagree on empty segments"
        slopes = scale * (scores / cap).cosh() ** -2 if cap else scale
        scores = cap * (scores / cap).tanh() if cap else scores
        if left >= 0:  # every vendor's window is aligned at the bottom right
            hidden, shift = torch.full(scores.shape[1:], -torch.inf), scores.shape[2] - scores.shape[1]
            assert causal and shift >= 0
            scores += hidden.triu(shift + 1) + hidden.tril(shift - left - 1)
        elif causal:
            assert scores.shape[1] == scores.shape[2], "vendors disagree on causal blocks that are not square"
            scores += torch.full(scores.shape[1:], -torch.inf).triu(1)
        yield rows, queries, ks, vs, scores, slopes


def attend(q, *arguments):
    parts = [(s.softmax(-1) @ v, s.logsumexp(-1)) for _, _, _, v, s, _ in _segments(q, *arguments)]
    out, lse = (torch.cat(part, 1) for part in zip(*parts, strict=True))
    return out.transpose(0, 1).to(q.dtype).contiguous(), lse.float()


def attend_backward(dout, out, lse, q, k, v, *arguments):
    """Like the fused kernels, it trusts the `out` and `lse` that it is given."""
    assert dout.shape == out.shape == q.shape and dout.dtype == out.dtype == q.dtype
    assert lse.shape == (q.shape[1], len(q)) and lse.dtype == torch.float32
    parts = []
    for rows, queries, keys, values, scores, slopes in _segments(q, k, v, *arguments):
        weights = (scores - lse[:, rows, None]).exp()
        do, o = (t[rows].double().transpose(0, 1) for t in (dout, out))
        dscores = weights * (do @ values.mT - (do * o).sum(-1, keepdim=True)) * slopes
        dk, dv = (t.unflatten(0, (k.shape[1], -1)).sum(1) for t in (dscores.mT @ queries, weights.mT @ do))
        parts.append((dscores @ keys, dk, dv))
    return [torch.cat(part, 1).transpose(0, 1).to(q.dtype).contiguous() for part in zip(*parts, strict=True)]


def with_signature(text):
    """Give `body(a)` the vendor's parameters, written as in its source; `a` holds the bound arguments."""

    def decorate(body):
        signature = inspect.signature(eval(f"lambda {text}: None", {"INT_MAX": INT_MAX}))

        def function(*args, **kwargs):
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            return body(SimpleNamespace(**bound.arguments))

        function.__signature__ = signature
        return function

    return decorate


def _bounds(offsets, most):
    assert offsets.dtype == torch.int32 and offsets.is_contiguous() and isinstance(most, int)
    assert offsets.diff().max() <= most
    return offsets.tolist()


def _flash_problem(a):
    for tensor in (a.q, a.k, a.v):
        assert tensor.dtype in HALVES and tensor.shape[2] % 8 == 0 and tensor.shape[2] <= 256
        assert tensor.stride(2) == 1 and tensor.stride(0) % 8 == tensor.stride(1) % 8 == tensor.data_ptr() % 16 == 0
    given = vars(a)
    assert given.get("dropout_p", 0) == 0 and isinstance(a.softcap, float) and given.get("alibi_slopes") is None
    left, right = given.get("window_size", (given.get("window_size_left"), given.get("window_size_right")))
    assert right == (-1 if left == -1 else 0)
    causal = given.get("causal", given.get("is_causal"))
    assert isinstance(causal, bool)
    scale = a.q.shape[2] ** -0.5 if a.softmax_scale is None else a.softmax_scale
    bounds = _bounds(a.cu_seqlens_q, a.max_seqlen_q), _bounds(a.cu_seqlens_k, a.max_seqlen_k)
    return a.q, a.k, a.v, *bounds, causal, scale, left, a.softcap


def _flash_forward(a):
    out, lse = attend(*_flash_problem(a))
    if a.max_seqlen_q == 1:  # FlashAttention 2's decoding path
        lse = lse.unflatten(0, (a.k.shape[1], -1)).mT.reshape(lse.shape)
    return out, lse, None, None


def _flash_backward(a):
    assert a.softmax_lse.is_contiguous(), "it is read as a raw pointer"
    assert isinstance(a.deterministic, bool)
    gradients = attend_backward(a.dout, a.out, a.softmax_lse, *_flash_problem(a))
    for target, gradient in zip((a.dq, a.dk, a.dv), gradients, strict=True):
        assert target.shape == gradient.shape and target.stride(2) == 1
        target.copy_(gradient)


def flash2_modules():
    segments = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale, causal"
    forward = with_signature(
        f"q, k, v, {segments}, window_size_left=-1, window_size_right=-1, softcap=0.0, alibi_slopes=None, "
        "return_softmax=False, block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False"
    )
    backward = with_signature(
        f"dout, q, k, v, out, softmax_lse, dq, dk, dv, {segments}, window_size_left, window_size_right, softcap, "
        "alibi_slopes, deterministic, rng_state=None, zero_tensors=False"
    )
    functions = {
        "_flash_attn_varlen_forward": _as_custom_op(forward(_flash_forward)),
        "_flash_attn_varlen_backward": _as_custom_op(backward(_flash_backward)),
    }
    return {"flash_attn.flash_attn_interface": functions}


def _as_custom_op(function):
    """Hide the signature as torch.library.custom_op does."""

    def operator(*args, **kwargs):
        return function(*args, **kwargs)

    operator._init_fn = function
    return operator


def flash3_modules(*, released):
    """Release 2.8.3, or the main branch after it."""
    inputs = (
        "k_new, v_new, qv, {out}, cu_seqlens_q, cu_seqlens_k, cu_seqlens_k_new, seqused_q, seqused_k, max_seqlen_q, "
        "max_seqlen_k, page_table, kv_batch_idx, leftpad_k, rotary_cos, rotary_sin, seqlens_rotary, q_descale, "
        "k_descale, v_descale, softmax_scale, "
    )
    saved = "cu_seqlens_q, cu_seqlens_k, sequed_q, sequed_k, max_seqlen_q, max_seqlen_k, dq, dk, dv, softmax_scale, "
    if released:
        inputs, saved = (text + "causal, window_size=(-1, -1)" for text in (inputs.format(out="out"), saved))
    else:
        window = "causal=False, window_size_left=-1, window_size_right=-1"
        inputs = inputs.format(out="out_").replace(",", "=None,") + window
        saved = saved.replace(",", "=None,") + "is_" + window
    forward = with_signature(f"q, k, v, {inputs}, attention_chunk=0, softcap=0.0, num_splits=1, sm_margin=0")
    backward = with_signature(f"dout, q, k, v, out, softmax_lse, {saved}, softcap=0.0, deterministic=False")
    functions = {"_flash_attn_forward": forward(_flash_forward), "_flash_attn_backward": backward(_flash_backward)}
    if released:
        return {"flash_attn_interface": functions}
    return {"flash_attn_3.flash_attn_interface": {name: _as_custom_op(f) for name, f in functions.items()}}


def _te_problem(a):
    assert all(t.is_contiguous() and t.dtype == a.fake_dtype in HALVES for t in (a.q, a.k, a.v))
    assert a.fused_attention_backend == "arbitrary" and a.dropout == 0
    for name, value in vars(a).items():
        assert not name.endswith("_layout") or value == "thd_thd_thd"
        assert not name.endswith("_format") or value == "thd"
    assert a.cu_seqlens_q_padded.equal(a.cu_seqlens_q) and a.cu_seqlens_kv_padded.equal(a.cu_seqlens_kv)
    bounds = _bounds(a.cu_seqlens_q, a.max_seqlen_q), _bounds(a.cu_seqlens_kv, a.max_seqlen_kv)
    causal = {"padding": False, "padding_causal": True, "padding_causal_bottom_right": True}[a.attn_mask_type]
    assert a.window_size[1] == (0 if a.attn_mask_type.endswith("bottom_right") else -1)
    return a.q, a.k, a.v, *bounds, causal, a.attn_scale or a.q.shape[2] ** -0.5, a.window_size[0]


def te_modules(*, recent, cudnn=(9, 18, 0)):
    """Release 2.20, or 2.4 to 2.14."""
    first = "max_seqlen_q, max_seqlen_kv, cu_seqlens_q, cu_seqlens_kv, q, k, v"
    last = (
        "fused_attention_backend, cu_seqlens_q_padded=None, cu_seqlens_kv_padded=None, attn_scale=None, dropout=0.0, "
        "qkv_layout='sbh3d', attn_mask_type='padding', window_size=(-1, -1)" + ", o_format='sbhd'" * recent
    )

    @with_signature(f"is_training, {first}, fake_dtype, {last}")
    def fused_attn_fwd(a):
        assert a.is_training is True, "the statistics are kept only in training"
        out, lse = attend(*_te_problem(a))
        return out, [lse.T.contiguous()[..., None], torch.zeros(2, dtype=torch.int64)]

    formats = ", do_format='sbhd', dqkv_layout='sbh3d'" * recent
    dqkv_dtype = "" if recent else "dqkv_dtype, "

    @with_signature(f"{first}, o, d_o, fake_dtype, {dqkv_dtype}aux_ctx_tensors, {last}{formats}, deterministic=False")
    def fused_attn_bwd(a):
        lse, generator_state = a.aux_ctx_tensors
        assert lse.shape == (*a.q.shape[:2], 1) and all(t.is_contiguous() for t in (lse, a.o, a.d_o))
        assert generator_state.shape == (2,) and generator_state.dtype == torch.int64
        assert recent or a.dqkv_dtype == str(a.q.dtype)
        return [*attend_backward(a.d_o, a.o, lse[..., 0].T, *_te_problem(a)), None]

    backends = {"F16_arbitrary_seqlen": "arbitrary"}
    fused = {"fused_attn_fwd": fused_attn_fwd, "fused_attn_bwd": fused_attn_bwd, "FusedAttnBackend": backends}
    return {
        "transformer_engine": {"__version__": "2.20.2" if recent else "2.4.0"},
        "transformer_engine.pytorch.cpp_extensions.fused_attn": fused,
        "transformer_engine.pytorch.utils": {"get_cudnn_version": lambda: cudnn},
        "transformer_engine.pytorch.constants": {"TE_DType": {dtype: str(dtype) for dtype in HALVES}},
    }


def _npu_problem(a, scale):
    assert a.input_layout == "TND" and a.head_num == a.query.shape[1] <= 256 and a.keep_prob == 1
    assert a.query.dtype in (*HALVES, torch.float32) and a.softmax_layout == ""
    for ends in (a.actual_seq_qlen, a.actual_seq_kvlen):
        assert isinstance(ends, list) and all(type(end) is int for end in ends)
        assert len(ends) <= 1024 and ends[-1] <= 2**20
    causal = a.atten_mask is not None  # without a mask the mode is ignored
    if causal:
        assert a.sparse_mode in (3, 4) and a.atten_mask.dtype == torch.bool and a.atten_mask.shape == (2048, 2048)
        assert a.atten_mask[::89].equal(torch.arange(2048) > torch.arange(0, 2048, 89)[:, None])
    assert a.sparse_mode != 4 or a.next_tockens == 0
    left = a.pre_tockens if a.sparse_mode == 4 else -1
    return a.query, a.key, a.value, [0, *a.actual_seq_qlen], [0, *a.actual_seq_kvlen], causal, scale, left


def npu_modules(deterministic=False):
    options = (
        "pse=None, padding_mask=None, atten_mask=None, {scale}=1.0, keep_prob=1.0, pre_tockens=INT_MAX, "
        "next_tockens=INT_MAX, inner_precise=0, prefix=None, actual_seq_qlen=None, actual_seq_kvlen=None, "
        "sparse_mode=0, gen_mask_parallel=True, sync=False, softmax_layout=''"
    )

    @with_signature("query, key, value, head_num, input_layout, " + options.format(scale="scale"))
    def npu_fusion_attention(a):
        out, lse = attend(*_npu_problem(a, a.scale))
        # Shaped [T, N, 8], but stored [N, length, 8], one sequence after another.
        stored = torch.cat([lse[:, start:end].flatten() for start, end in pairwise([0, *a.actual_seq_qlen])])
        stored = stored.view(-1, a.head_num, 1).repeat(1, 1, 8)
        maximum = stored.floor() - 1
        return out, maximum, (stored - maximum).exp(), None, 0, 0, 0

    @with_signature(
        "query, key, value, dy, head_num, input_layout, *, softmax_max=None, softmax_sum=None, softmax_in=None, "
        "attention_in=None, seed=0, offset=0, numels=0, " + options.format(scale="scale_value")
    )
    def npu_fusion_attention_grad(a):
        for statistic in (a.softmax_max, a.softmax_sum):
            assert statistic.shape == (len(a.query), a.head_num, 8) and statistic.is_contiguous()
            assert statistic.equal(statistic[..., :1].expand_as(statistic))
        assert torch.are_deterministic_algorithms_enabled() == deterministic, "it follows torch's global setting"
        stored = (a.softmax_max + a.softmax_sum.log())[..., 0]
        lse = torch.cat([stored[i:j].reshape(a.head_num, -1) for i, j in pairwise([0, *a.actual_seq_qlen])], 1)
        return *attend_backward(a.dy, a.attention_in, lse, *_npu_problem(a, a.scale_value)), None, None

    functions = {"npu_fusion_attention": npu_fusion_attention, "npu_fusion_attention_grad": npu_fusion_attention_grad}
    return {"torch_npu": functions}


def _aten_flash_arguments(q, k, v, cu_q, cu_k, max_q, max_k, dropout_p, causal, scale, left, right):
    segments = {"cu_seqlens_q": cu_q, "cu_seqlens_k": cu_k, "max_seqlen_q": max_q, "max_seqlen_k": max_k}
    fixed = {"softcap": 0.0, "window_size": (left, right), "deterministic": False}
    return SimpleNamespace(q=q, k=k, v=v, dropout_p=dropout_p, causal=causal, softmax_scale=scale, **segments, **fixed)


def _aten_flash_forward(*arguments, scale=None, window_size_left=-1, window_size_right=-1):
    out, lse, _, _ = _flash_forward(_aten_flash_arguments(*arguments[:9], scale, window_size_left, window_size_right))
    return out, lse, torch.zeros(2, dtype=torch.uint64), torch.empty(0), torch.empty(0)


def _aten_flash_backward(dout, q, k, v, out, lse, *rest, scale=None, window_size_left=-1, window_size_right=-1):
    a = _aten_flash_arguments(q, k, v, *rest[:6], scale, window_size_left, window_size_right)
    assert rest[6].shape == (2,) and rest[6].dtype == torch.uint64
    a.dout, a.out, a.softmax_lse = dout, out, lse
    a.dq, a.dk, a.dv = map(torch.empty_like, (q, k, v))
    _flash_backward(a)
    return a.dq, a.dk, a.dv


def _check_efficient(q, k, v, bias):
    assert q.shape[1] == k.shape[1] == v.shape[1], "it has no grouped-query attention"
    assert all(t.stride(3) == 1 and t.stride(2) * t.itemsize % 16 == 0 for t in (q, k, v))
    if bias is not None:
        assert bias.shape == (*q.shape[:3], k.shape[2]) and bias.dtype == q.dtype
        assert all(stride % 8 == 0 for stride, size in zip(bias.stride()[:3], bias.shape, strict=False) if size > 1)


def _aten_efficient_forward(q, k, v, bias, with_lse, dropout_p=0.0, causal=False, *, scale=None):
    _check_efficient(q, k, v, bias)
    assert with_lse
    cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    out, lse = cpu(q, k, v, dropout_p, causal, attn_mask=bias, scale=scale)
    return out, torch.nn.functional.pad(lse, (0, -q.shape[2] % 32), value=torch.inf), torch.empty(0), torch.empty(0)


def _aten_efficient_backward(dout, q, k, v, bias, out, lse, seed, offset, dropout_p, wanted, causal=False, *, scale):
    _check_efficient(q, k, v, bias)
    assert lse.shape[2] == -(-q.shape[2] // 32) * 32 and lse.is_contiguous() and wanted == [True, True, True, False]
    cpu = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu_backward
    return *cpu(dout, q, k, v, out, lse[..., : q.shape[2]], dropout_p, causal, attn_mask=bias, scale=scale), None


def _cudnn_problem(q, k, v, bias, dropout_p, causal, scale):
    assert bias is None and dropout_p == 0 and q.dtype in HALVES and len(q) == 1 and q.shape[3] <= 128
    assert q.shape[2] % 128 == k.shape[2] % 128 == 0, "every new shape costs a plan"
    return *(t[0].transpose(0, 1) for t in (q, k, v)), [0, q.shape[2]], [0, k.shape[2]], causal, scale


def _aten_cudnn_forward(q, k, v, bias, with_lse, dropout_p=0.0, causal=False, debug=False, *, scale=None):
    assert with_lse
    out, lse = attend(*_cudnn_problem(q, k, v, bias, dropout_p, causal, scale))
    return out.transpose(0, 1)[None], lse[None, ..., None], None, None, q.shape[2], k.shape[2], None, None, None


def _aten_cudnn_backward(dout, q, k, v, out, lse, seed, offset, bias, cu_q, cu_k, max_q, max_k, *options, scale):
    assert dout.stride() == out.stride() and lse.shape == (*q.shape[:3], 1) and lse.is_contiguous()
    assert (cu_q, cu_k, max_q, max_k) == (None, None, q.shape[2], k.shape[2])
    problem = _cudnn_problem(q, k, v, bias, *options, scale)
    gradients = attend_backward(dout[0].transpose(0, 1), out[0].transpose(0, 1), lse[0, ..., 0], *problem)
    return tuple(gradient.transpose(0, 1)[None] for gradient in gradients)


@functools.cache
def _register_cuda_operators_on_cpu():
    """Under torch's own schemas, so that the dispatcher checks our arguments. They have no CPU kernel otherwise."""
    library = torch.library.Library("aten", "IMPL")
    library.impl("_flash_attention_forward", _aten_flash_forward, "CPU")
    library.impl("_flash_attention_backward", _aten_flash_backward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention", _aten_efficient_forward, "CPU")
    library.impl("_scaled_dot_product_efficient_attention_backward", _aten_efficient_backward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention", _aten_cudnn_forward, "CPU")
    library.impl("_scaled_dot_product_cudnn_attention_backward", _aten_cudnn_backward, "CPU")
    return library


ADAPTERS = {
    "torch-flash": (TorchFlashKernel, dict),
    "torch-cudnn": (TorchCudnnKernel, dict),
    "torch-efficient": (EfficientKernel, dict),
    "flash2": (Flash2Kernel, flash2_modules),
    "flash3-2.8.3": (Flash3Kernel, functools.partial(flash3_modules, released=True)),
    "flash3-main": (Flash3Kernel, functools.partial(flash3_modules, released=False)),
    "te-2.4": (TransformerEngineKernel, functools.partial(te_modules, recent=False)),
    "te-2.20": (TransformerEngineKernel, functools.partial(te_modules, recent=True)),
    "npu": (AscendKernel, npu_modules),
}


def install(monkeypatch, modules, capability=(9, 0)):
    """Make the doubles importable, and the device look like a GPU of this capability."""
    _register_cuda_operators_on_cpu()
    monkeypatch.setattr(Workload, "capability", capability)
    monkeypatch.setattr(Workload, "cudnn_version", 91900)
    for name, attributes in modules.items():
        module = ModuleType(name)
        vars(module).update(attributes)
        monkeypatch.setitem(sys.modules, name, module)


def on_cpu(kernel_class):
    return type(kernel_class.__name__, (kernel_class,), {"device_type": "cpu"})


def doubled_kernel(monkeypatch, adapter, dtype, head_dim, **features):
    """Our real adapter over its double."""
    kernel_class, modules = ADAPTERS[adapter]
    install(monkeypatch, modules())
    return on_cpu(kernel_class)(Workload(device=torch.device("cpu"), dtype=dtype, head_dim=head_dim, **features))
