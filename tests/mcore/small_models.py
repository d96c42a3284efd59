"""A small `GPTModel` on a planned micro-batch, inside a rank that has no training loop."""

import numpy as np
import torch
import torch.distributed as dist

VOCAB, HIDDEN, LAYERS = 96, 16, 3


def join(tp=1):
    """The rank's pool, in a job whose TP groups have this size."""
    from megatron.core import parallel_state, tensor_parallel

    from megatron_dhp.mcore import cpu
    from megatron_dhp.runtime.groups import RankPool

    cpu.enable()
    if not dist.is_initialized():
        dist.init_process_group("gloo")
    parallel_state.destroy_model_parallel()
    parallel_state.initialize_model_parallel(tp)
    tensor_parallel.model_parallel_cuda_manual_seed(0, force_reset_rng=True)
    pools = [range(first, dist.get_world_size(), tp) for first in range(tp)]
    return RankPool.create(pools, device=torch.device("cpu"))


def build(*, tied=False, kind=None, **settings):
    """The same weights at every call, with DHP's attention and nothing else of DHP's."""
    from megatron.core import parallel_state
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
    from megatron.core.transformer import TransformerConfig

    from megatron_dhp.mcore.attention import with_dhp_attention

    torch.manual_seed(0)
    defaults = dict(num_layers=LAYERS, hidden_size=HIDDEN, num_attention_heads=2, hidden_dropout=0, attention_dropout=0)
    config = TransformerConfig(
        **defaults | settings,
        tensor_model_parallel_size=parallel_state.get_tensor_model_parallel_world_size(),
        normalization="RMSNorm",
        use_cpu_initialization=True,
        init_method_std=0.3,
    )
    spec = with_dhp_attention(get_gpt_layer_local_spec(normalization="RMSNorm"))
    model = (kind or GPTModel)(config, spec, VOCAB, 64, share_embeddings_and_output_weights=tied)
    return model.to(config.params_dtype)


def micro_batch(pool, model, mask, ranks=None, samples=1, prefix=0, **shape):
    """So many samples with this loss mask, on these ranks or on this one. They share `prefix` tokens."""
    from megatron_dhp.batch.packing import RankPosition, SampleShare, build_micro_batch, rows_of
    from megatron_dhp.batch.sequences import Sequences
    from megatron_dhp.mcore.device_batch import DeviceBatch
    from megatron_dhp.planner import Group, ModelShape, Problem, SizeTable, estimate_cost
    from megatron_dhp.planner.plan import Prefix
    from megatron_dhp.runtime.kernels import select_kernel

    tokens, labels = np.random.default_rng(0).integers(VOCAB, size=(2, len(mask)))
    columns = dict(tokens=tokens, labels=labels, loss_mask=np.float32(mask), position_ids=np.arange(len(mask)))
    numbers = tuple(range(samples))
    group = Group(ranks or (pool.rank,), numbers, prefixes=(Prefix(numbers, prefix),) if prefix else (), **shape)
    sizes = ModelShape(layers=1, hidden=8, ffn_hidden=8, heads=2, kv_heads=2, head_dim=4, vocab=8)
    problem = Problem(ranks=pool.size, max_tokens_per_rank=64, kv_heads=2, cost=estimate_cost(sizes, "cpu"))
    shares = [SampleShare(len(mask), (), rows_of(columns, group, pool.rank, number)) for number in numbers]
    batch = build_micro_batch(group, RankPosition(pool.rank), problem, shares, None)
    workload = dict(dtype=model.config.params_dtype, head_dim=model.config.kv_channels)
    kernel = select_kernel(device=pool.device, windows=bool(model.config.window_size), **workload)
    return DeviceBatch(batch, Sequences(SizeTable.checked([[len(mask)]] * samples)), pool, kernel)


def forward(model, batch, **options):
    with batch.running():
        options = {"labels": batch.labels} | options
        return model(batch.tokens, batch.position_ids, None, packed_seq_params=batch.pack, **options)


def gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return {name: torch.zeros_like(p) if p.grad is None else p.grad for name, p in model.named_parameters()}
