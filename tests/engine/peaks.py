"""Inside a rank: the counted peak bytes of real layers, beside those that the planner allows for."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from megatron_dhp.planner import ModelShape
from megatron_dhp.planner.builder import BudgetOrigin, Parallelism, TokenBudget, build_problem
from tests.engine.calibration.observers import Tally
from tests.mcore import small_models

ESTIMATED = TokenBudget(1 << 20, BudgetOrigin.ESTIMATED)


class Pack(NamedTuple):
    rows: int  # on each rank
    degree: int = 1
    a2a: int = 1
    recompute: int = 0
    one_exchange: bool = False
    samples: int = 1
    prefix: int = 0  # tokens that they share, which the rows hold once


def allowed_bytes(shape, parallelism, sizes, pack):
    """The room in which the estimate would give this very load as the budget."""
    problem, activations = build_problem(shape, parallelism, "cpu", ESTIMATED), parallelism.activations(shape)
    return activations.reserve_bytes + problem.load(sizes, *pack[1:5]) * activations.bytes_per_token


def survey_gpt(cases, tp=1):
    """Counted over allowed bytes for each (changes to the shape, to the config, packs). Other members are echoes."""
    from megatron_dhp.tools.verify.stand_ins import cut_off_pool

    small_models.join(tp)
    ratios = {}
    for name, (shape, settings, packs) in cases.items():
        shape = replace(shape, tensor_parallel=tp, fused_layers=False, fused_activation=False)
        model = _gpt(shape, settings)
        parallelism = Parallelism(pools=[[0] * 8], sequence_parallel=model.config.sequence_parallel)
        _run(model, cut_off_pool(0, 1, torch.device("cpu")), Pack(2))  # gradients then exist, as in training
        for pack in packs:
            with Tally(math.inf) as tally:
                _run(model, cut_off_pool(0, pack.degree, torch.device("cpu")), pack)
            sizes = [[(pack.rows * pack.degree - pack.prefix) // pack.samples]] * pack.samples
            sizes += [[pack.prefix]] if pack.prefix else []
            ratios[name, pack] = tally.peak / allowed_bytes(shape, parallelism, sizes, pack)
    return ratios


def _gpt(shape: ModelShape, settings):
    from megatron.core.models.gpt import GPTModel
    from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec, get_gpt_mtp_block_spec
    from megatron.core.transformer import MLATransformerConfig, TransformerConfig
    from megatron.core.transformer.transformer_block import TransformerBlockSubmodules

    from megatron_dhp.engine.model import model_shape
    from megatron_dhp.mcore.attention import with_dhp_attention
    from megatron_dhp.mcore.delta_net import delta_net_spec
    from megatron_dhp.mcore.experts import prepare_experts
    from megatron_dhp.mcore.head import use_supervised_head
    from megatron_dhp.mcore.latent import prepare_latent_attention
    from megatron_dhp.mcore.mtp import prepare_prediction
    from megatron_dhp.mcore.patching import Patches
    from megatron_dhp.mcore.recompute import recompute_by_plan
    from megatron_dhp.mcore.rotary import rotate_by_row
    from megatron_dhp.models.decoder import RMSNorm

    defaults = dict(hidden_dropout=0, attention_dropout=0, add_bias_linear=False, qk_layernorm=True)
    config = (MLATransformerConfig if shape.latent else TransformerConfig)(
        **defaults | settings,
        num_layers=shape.layers,
        hidden_size=shape.hidden,
        ffn_hidden_size=shape.ffn_hidden,
        num_attention_heads=shape.heads,
        num_query_groups=shape.kv_heads,
        kv_channels=shape.head_dim,
        gated_linear_unit=shape.gated_mlp,
        params_dtype={2: torch.bfloat16, 4: torch.float32}[shape.bytes_per_value],
        tensor_model_parallel_size=shape.tensor_parallel,
        normalization="RMSNorm",
        use_cpu_initialization=True,
    )
    read = model_shape(config, shape.vocab)
    assert (read.kinds, read.delta, read.layer_weights) == (shape.kinds, shape.delta, shape.layer_weights)

    def layer_of(kind):
        experts = config.num_moe_experts if kind.mlp == "E" else None
        options = dict(normalization="RMSNorm", multi_latent_attention=bool(shape.latent))
        layer = with_dhp_attention(get_gpt_layer_local_spec(num_experts=experts, **options))
        parts, attention = layer.submodules, layer.submodules.self_attention.submodules
        parts.input_layernorm = parts.pre_mlp_layernorm = RMSNorm
        if config.qk_layernorm:
            attention.q_layernorm = attention.k_layernorm = attention.kv_layernorm = RMSNorm
        if kind.mixer == "G":
            projections = dict(in_proj=attention.linear_qkv, out_proj=attention.linear_proj)
            parts.self_attention = delta_net_spec(**projections, out_norm=RMSNorm)
        return layer

    spec = TransformerBlockSubmodules([layer_of(shape.kind_of(layer)) for layer in range(shape.layers)], RMSNorm)
    options = dict(share_embeddings_and_output_weights=True, position_embedding_type="rope")
    if shape.prediction_layers:
        options["mtp_block_spec"] = get_gpt_mtp_block_spec(config, spec, False)
    model, patches = GPTModel(config, spec, shape.vocab, 4096, **options).to(config.params_dtype), Patches("Megatron")
    rotate_by_row([model], patches)
    prepare_latent_attention([model], patches)
    prepare_prediction([model], patches)
    prepare_experts(config, [model], patches)
    recompute_by_plan([model], patches)
    if not shape.full_logits:
        use_supervised_head([model], patches)
    return model


def _run(model, pool, pack):
    mask = np.repeat([0, 1], [pack.prefix, (pack.rows * pack.degree - pack.prefix) // pack.samples])
    shape = dict(list(pack._asdict().items())[2:])
    batch = small_models.micro_batch(pool, model, mask, tuple(range(pack.degree)), **shape)
    (small_models.forward(model, batch, loss_mask=batch.loss_mask) * batch.loss_mask).sum().backward()


def survey_job(packs):
    """An observer. Its result holds the same ratios for each (pack, share of vision) in a full pipeline."""
    from megatron_dhp.engine import startup
    from megatron_dhp.engine.calibration.restore import restoring_state
    from megatron_dhp.engine.calibration.runner import TrialRunner
    from megatron_dhp.engine.calibration.trials import Mix, Shape, TrialDesign

    ratios, pose = {}, startup._pose_problem

    def survey(config, job, model, data, kernel):
        problem, lines = pose(config, job, model, data, kernel)
        shape, parallelism = startup._shape_as_built(job, model), startup._parallelism(config, job, model)
        runner = TrialRunner(job, model, kernel, problem)
        design = TrialDesign(problem, runner.frame)
        with restoring_state(model.chunks, job.device):
            runner.fill_pipeline(design.trial(2 * runner.frame.tokens, Mix(vision=1.0)))
            for pack, vision in packs:
                mix = Mix(vision=vision, recomputed=pack.recompute / shape.layers)
                trial = design.trial(pack.rows, mix, Shape(pack.degree, pack.a2a))
                with Tally(math.inf) as tally:
                    runner.fill_pipeline(trial)
                ratios[pack, vision] = runner.largest(tally.peak) / allowed_bytes(shape, parallelism, trial.sizes, pack)
        return problem, lines

    startup._pose_problem = survey
    return ratios
