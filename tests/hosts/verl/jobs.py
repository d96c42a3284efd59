"""What runs in the ranks: verl's own workers, built from its trainers' configs, on the stock engine or on ours."""

import copy
import dataclasses
import functools
from functools import partial
from unittest import mock

import torch
import torch.distributed as dist
from hydra import compose, initialize_config_module
from omegaconf import OmegaConf
from verl.trainer.ppo import core_algos
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.metric import reduce_metrics
from verl.utils.torch_dtypes import PrecisionType
from verl.workers.config import TrainingWorkerConfig
from verl.workers.engine_workers import ActorRolloutRefWorker, TrainingWorker
from verl.workers.utils.losses import sft_loss, value_loss

from megatron_dhp.errors import DHPError
from tests.hosts.verl import data

STOCK, OURS = "megatron", "megatron_dhp"
BUDGET = 64
AGGREGATIONS = ("token-mean", "token-sum", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm")
WITHOUT_A_GPU = dict(
    use_cpu_initialization=True, apply_rope_fusion=False, persist_layer_norm=False, gradient_accumulation_fusion=False,
    masked_softmax_fusion=False, bias_activation_fusion=False, bias_dropout_fusion=False, moe_grouped_gemm=False,
    moe_permute_fusion=False, cross_entropy_loss_fusion=False, transformer_impl="local", attention_backend="unfused",
)  # fmt: skip


@functools.cache
def composed(engine):
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", [f"model_engine={engine}"])


def configure(engine, folder, settings=()):
    """`settings` are keys of the actor, which the critic shares, or those of the model."""
    config = copy.deepcopy(composed(engine))
    role = {
        "use_dynamic_bsz": True, "ppo_max_token_len_per_gpu": BUDGET, "ppo_micro_batch_size_per_gpu": 1,
        "optim.total_training_steps": 100, "optim.lr": 2e-3, "optim.override_optimizer_config.adam_eps": 1e-3,
        "megatron.override_transformer_config": WITHOUT_A_GPU, "model.path": str(folder), **dict(settings),
    }  # fmt: skip
    update = partial(OmegaConf.update, config, force_add=True)
    for key, value in role.items():
        update(f"actor_rollout_ref.{key}" if key.startswith("model.") else f"actor_rollout_ref.actor.{key}", value)
        update(f"critic.{key}", value)
        if key.startswith("megatron.dhp"):
            update(f"actor_rollout_ref.ref.{key}", value)
    for other in ("ref", "rollout"):
        update(f"actor_rollout_ref.{other}.log_prob_micro_batch_size_per_gpu", 1)
    return config


def policy(config, role="actor"):
    worker = ActorRolloutRefWorker(config.actor_rollout_ref, role)
    worker.init_model()
    return getattr(worker, role)


def critic(config):
    """As verl's trainer makes it, with a head that does not depend on the layout."""
    settings = omega_conf_to_dataclass(config.critic)
    settings.engine.use_dynamic_bsz = settings.use_dynamic_bsz
    settings.engine.max_token_len_per_gpu = settings.engine.infer_max_token_len_per_gpu = BUDGET
    settings.engine.micro_batch_size_per_gpu = settings.engine.infer_micro_batch_size_per_gpu = 1
    worker = TrainingWorker(
        TrainingWorkerConfig(
            model_type="value_model",
            model_config=settings.model,
            engine_config=settings.engine,
            optimizer_config=settings.optim,
            checkpoint_config=settings.checkpoint,
        )
    )
    worker.reset()
    worker.set_loss_fn(partial(value_loss, config=settings))
    for name, weight in (each for chunk in worker.engine.module for each in chunk.named_parameters()):
        if name.endswith("output_layer.weight"):
            weight.data.copy_(head(weight.shape[1]))
    return worker


def head(width):
    return torch.randn(width, generator=torch.Generator().manual_seed(1)) / width**0.5


def share(worker, samples, form="nested", **meta):
    engine = worker.engine
    return data.batch(samples, form, engine.get_data_parallel_rank(), engine.get_data_parallel_size(), **meta)


def infer(worker, samples, form="nested", **meta):
    """The outputs for each of this replica's responses."""
    batch = share(worker, samples, form, compute_loss=False, **meta)
    own = samples[worker.engine.get_data_parallel_rank() :: worker.engine.get_data_parallel_size()]
    if (output := worker.infer_batch(batch)) is None:
        return None
    return {
        name: [row[len(s["prompts"]) - 1 : -1].tolist() for row, s in zip(output[name].unbind(), own, strict=True)]
        for name in output.keys() - {"metrics"}
    }


def train(worker, samples, form="nested", loss=None, **meta):
    """What the trainer would log of one step."""
    if loss is not None:
        worker.set_loss_fn(loss)
    torch.manual_seed(0)
    if (output := worker.train_mini_batch(share(worker, samples, form, num_mini_batch=1, **meta))) is None:
        return None
    return {k: float(v) for k, v in reduce_metrics(output["metrics"]).items() if not k.startswith(("perf/", "mfu"))}


def varied(loss, mode=None, **settings):
    config = copy.copy(loss.keywords["config"])
    vars(config).update(settings)
    if mode:
        vars(config)["policy_loss"] = dataclasses.replace(config.policy_loss, loss_mode=mode, dro_beta=0.1)
    return partial(loss.func, config=config)


def ranking_loss(model_output, data, dp_group):
    """It couples a micro-batch's samples, and the replicas."""
    rows = zip(model_output["log_probs"].unbind(), data["prompts"].unbind(), strict=True)
    sums = torch.stack([row[len(prompt) - 1 : -1].mean() for row, prompt in rows])
    return sums.logsumexp(0) / dist.get_world_size(dp_group), {"first": sums[0].item()}


def every_loss(engine, folder):
    """Steps that follow one another, so that each shows the gradients of those before."""
    config, samples, seen = configure(engine, folder, {"megatron.param_offload": True}), data.rollouts(), {}
    actor = policy(config)
    ppo = actor.loss_fn
    grpo = varied(ppo, use_kl_loss=True, kl_loss_coef=0.1, entropy_coeff=0.05)
    for form in ("nested", "padded"):
        seen[f"scores {form}"] = infer(actor, samples, form, calculate_entropy=True)
        for mode in AGGREGATIONS if form == "nested" else AGGREGATIONS[-2:]:
            seen[f"grpo {mode} {form}"] = train(
                actor, samples, form, varied(grpo, loss_agg_mode=mode), calculate_entropy=True
            )
    for mode in sorted(core_algos.POLICY_LOSS_REGISTRY.keys() - {"bypass_mode"}):
        seen[f"policy loss {mode}"] = train(actor, samples, loss=varied(ppo, mode))
    seen["own loss"] = train(actor, samples, loss=ranking_loss)
    seen["sft"] = train(actor, samples, "sft", partial(sft_loss, config=None))
    validated = actor.infer_batch(share(actor, samples, "sft"))
    seen["validation"] = validated["metrics"]["loss"]
    seen["scores after"] = infer(actor, samples, temperature=1.3)
    valuer = critic(configure(engine, folder))
    for mode in AGGREGATIONS:
        seen[f"value loss {mode}"] = train(valuer, samples, loss=varied(valuer.loss_fn, loss_agg_mode=mode))
    seen["values"] = infer(valuer, samples)
    return seen


def all_roles(engine, folder, settings, roles=("ref", "actor", "critic")):
    """On micro-batches of one sample, so that verl's metrics do not depend on the layout."""
    ours = {"megatron.dhp.max_tokens_per_rank": 32} if engine == OURS else {}
    config, seen = configure(engine, folder, {"use_dynamic_bsz": False, **ours, **settings}), {}
    for role in roles:
        worker = critic(config) if role == "critic" else policy(config, role)
        hf_config = worker.model_config.hf_config
        samples = data.rollouts(hf_config if hasattr(hf_config, "vision_config") else None)
        seen[f"{role} scores"] = infer(worker, samples, calculate_entropy=True)
        if role == "ref":
            continue
        own = worker.loss_fn
        if role == "actor":
            seen["sft"] = train(worker, samples, "sft", partial(sft_loss, config=None))
            seen["two passes"] = train(worker, samples, loss=varied(own, "geo_mean"))
        seen[f"{role} step"] = train(worker, samples, loss=own)
        if engine == OURS:
            seen[f"{role} plan"] = worker.engine._planned.last_pass
        seen[f"{role} step of one sample"] = train(worker, samples[:1])
        seen[f"{role} scores after"] = infer(worker, samples)
        if "model.lora.rank" in settings:
            seen["scores without adapters"] = infer(worker, samples, no_lora_adapter=True)
        if role == "actor":
            weights = dict(worker.engine.get_per_tensor_param(base_sync_done=True)[0])
            seen["weights for rollouts"] = {name: each.abs().mean().item() for name, each in weights.items()}
    return seen if worker.engine.is_mp_src_rank_with_outputs() else None


def in_bf16(folder, settings):
    with mock.patch.object(PrecisionType, "to_dtype", lambda precision: torch.bfloat16):
        return all_roles(OURS, folder, settings, ["actor", "critic"])


def resumed(folder, settings):
    """The second and third steps, of the worker that saved after the first and of a new one that loads."""
    config, samples = configure(OURS, folder, settings), data.rollouts()
    first, second, saved = policy(config), policy(config), str(folder.with_name("checkpoint"))
    train(first, samples)
    train(second, samples[:1])  # Megatron loads only into a torch optimizer that has taken a step
    first.save_checkpoint(saved)
    with torch.no_grad():  # in fp32 it copies into the parameters themselves
        second.load_checkpoint(saved)
    for state in second.engine.optimizer.optimizer.state.values():
        state["step"] = state["step"].clone()  # Megatron gave torch's Adam one counter for all, as under verl's engine
    return [{step: train(each, samples) for step in (2, 3)} for each in (first, second)]


def transformers_vision(folder):
    config = data.transformers.AutoConfig.from_pretrained(folder)
    return data.by_transformers(folder, data.rollouts(config), head(config.text_config.hidden_size))


def mistakes(folder):
    """The message of each. Those in a batch are made by the last rank alone."""

    def message(attempt):
        try:
            attempt()
        except Exception as error:
            return next(
                (str(each) for each in (error, error.__cause__) if isinstance(each, DHPError)), None
            )  # or Hydra's

    def reads_prompts(model_output, data, dp_group):
        return model_output["log_probs"].values().sum(), {}

    def twice():
        for _ in range(2):
            actor.engine.forward_backward_batch(share(actor, samples, max_token_len_per_gpu=BUDGET), ppo)

    settings = {
        "megatron.router_replay.mode": "R2", "megatron.use_megatron_fsdp": True, "megatron.dhp.solvr": "paper",
        "model.use_fused_kernels": True, "model.use_remove_padding": False, "use_dynamic_bsz": False,
        "megatron.override_transformer_config.moe_z_loss_coeff": 0.1,
    }  # fmt: skip
    seen = {key: message(partial(policy, configure(OURS, folder, {key: value}))) for key, value in settings.items()}
    actor, samples, is_last = (
        policy(configure(OURS, folder)),
        data.rollouts(),
        dist.get_rank() == dist.get_world_size() - 1,
    )
    ppo, pictured = actor.loss_fn, [*samples[:-1], samples[-1] | {"media": {"pixel_values": torch.zeros(4, 4)}}]
    dropping = {"megatron.override_transformer_config.hidden_dropout": 0.1}
    endless = samples[-1] | {"prompts": torch.zeros(20_000, dtype=torch.long)}
    return seen | {
        "calculate_sum_pi_squared": message(lambda: infer(actor, samples, calculate_sum_pi_squared=is_last)),
        "distillation_use_topk": message(lambda: train(actor, samples, distillation_use_topk=is_last)),
        "Raise megatron.dhp.max_tokens_per_rank": message(lambda: infer(actor, [*samples[:-1], endless])),
        "no vision tower": message(lambda: infer(actor, pictured)),
        "outside its response": message(lambda: train(actor, samples, loss=reads_prompts)),
        "dropout of 0.1": message(lambda: train(policy(configure(OURS, folder, dropping)), samples, loss=ranking_loss)),
        "a second backward pass": message(twice),
    }


def run(cases):
    """`cases` are names with a function of this module and its arguments. The stock engine's come first."""
    dist.init_process_group("gloo")
    return {name: globals()[function](*args) for name, (function, *args) in cases.items()}
