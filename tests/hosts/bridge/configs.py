"""Checks on Bridge's own config classes. Each runs in a process that has Bridge."""

import copy
import importlib
import os
import sys
import types
from pathlib import Path
from unittest import mock

import pytest
import torch
from megatron.bridge.data.builders.energon import EnergonDatasetConfig, QwenVLEnergonTaskEncoderConfig
from megatron.bridge.models.gpt.gpt_builder import GPTModelConfig
from megatron.bridge.models.gpt_oss.gpt_oss_bridge import GPTOSSBridge
from megatron.bridge.models.gpt_provider import local_layer_spec
from megatron.bridge.models.transformer_config import TransformerConfig
from megatron.bridge.training import config as sections
from megatron.bridge.training.model_load_save import load_megatron_model, load_model_config
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils.omegaconf_utils import process_config_with_overrides
from megatron.core.transformer.attention import SelfAttention
from megatron.core.transformer.dot_product_attention import DotProductAttention

from megatron_dhp import DHPError
from megatron_dhp.bridge import enable, install, load_config
from megatron_dhp.config.unsupported import UNSUPPORTED
from megatron_dhp.hosts.bridge.samples import BridgeSamples
from megatron_dhp.mcore.attention import DHPAttention
from megatron_dhp.recipes.files import shipped_recipes
from megatron_dhp.recipes.keys import known_keys
from tests.hosts.bridge.jobs import STEP_FUNCTIONS, Conversations, bridges_own_dataset, tiny_config
from tests.mcore.small_models import join


def write(folder, text):
    Path(folder, "recipe.yaml").write_text(text)
    return f"{folder}/recipe.yaml"


def overrides_apply_in_order(folder):
    file = write(folder, "dhp:\n  solver: paper\n  a2a_size: 2\nmodel:\n  seq_length: 1e3\n  activation_func: gelu\n")
    config = tiny_config("gpt")
    more = ["+dhp.solver=static", "model.params_dtype=bfloat16", "env_vars.A=1", "mixed_precision=bf16_mixed"]
    assert enable(config, file, *more, "mixed_precision.grad_reduce_in_fp32=false") is config
    assert (config.dhp.enabled, config.dhp.solver, config.dhp.a2a_size) == (True, "static", 2)
    assert (config.model.seq_length, config.dataset.seq_length, config.env_vars) == (1000, 1000, {"A": 1})
    assert (config.model.activation_func, config.model.params_dtype) == (torch.nn.functional.gelu, torch.bfloat16)
    assert config.mixed_precision.bf16 and not config.mixed_precision.grad_reduce_in_fp32
    assert copy.deepcopy(config).dhp == config.dhp

    process_config_with_overrides(config, write(folder, "dhp:\n  kernel: dense\n"), ["dhp.max_tokens_per_rank=64"])
    assert (config.dhp.kernel, config.dhp.max_tokens_per_rank) == ("dense", 64)

    config = tiny_config("gpt")
    config.model = GPTModelConfig(transformer=TransformerConfig(num_layers=2, hidden_size=8, num_attention_heads=2))
    assert enable(config, "model.context_parallel_size=2").model.transformer.context_parallel_size == 2


def mistakes_are_errors(folder):
    for text, message in [
        ("dhp:\n  solvr: paper\n", r"recipe.yaml:2: unknown key dhp.solvr; the nearest is dhp.solver"),
        ("model:\n\n  vision_dp_when_pc: true\n", r"recipe.yaml:3: .*the nearest is model.vision_dp_when_cp"),
        ("dhp:\n  a2a_size: two\n", r"recipe.yaml:2: .*give a whole number"),
        ("train:\n  train_iters: many\n", r"recipe.yaml:2: .*give a whole number"),
        ("dhp: true\n", r"recipe.yaml:1: dhp is a section"),
        ("comm_overlap:\n  tp_comm_overlap: false\n", r"recipe.yaml:2: .*comm_overlap is None"),
        ("mixed_precision: bf17\n", r"recipe.yaml:1: .*bf17"),
    ]:
        with pytest.raises(DHPError, match=message):
            enable(tiny_config("qwen"), write(folder, text))
    with pytest.raises(DHPError, match="for another checkpoint"):
        enable(tiny_config("qwen"), "qwen3-vl-8b")
    with pytest.raises(AttributeError):
        enable(tiny_config("gpt")).dhp.solvr = "paper"
    # The same, through Bridge's own function
    with pytest.raises(DHPError, match="did you mean 'solver'"):
        process_config_with_overrides(enable(tiny_config("gpt")), write(folder, "dhp: {solvr: paper}"))
    with pytest.raises(DHPError, match="first call enable"):
        process_config_with_overrides(tiny_config("gpt"), write(folder, "dhp: {enabled: true}"))
    with pytest.raises(DHPError, match=r"dhp\.a2a_size is 'two'"):
        process_config_with_overrides(enable(tiny_config("gpt")), None, ["dhp.a2a_size=two"]).validate()


def bad_configs_are_refused_before_any_group_exists(folder):
    os.environ["WORLD_SIZE"] = "12"
    trap = ["model.context_parallel_size=6", "model.cp_comm_type=a2a+p2p"]
    for overrides, message in [
        (trap, r"(?s)model.hierarchical_context_parallel_sizes is not set.*is set by model.cp_comm_type=a2a"),
        ([*trap, "dhp.enabled=false"], "broken gradients"),
        ([*trap, "model.hierarchical_context_parallel_sizes=[3,2]"], "2 KV heads"),
        ([*trap, "model.hierarchical_context_parallel_sizes=[-2,-3]"], "two positive"),
        (["model.cp_comm_type=p2p+a2a"], "unknown type"),
        (["model.attention_dropout=0.1"], "model.attention_dropout is 0.1, which cannot be used with dhp.enabled"),
        (["ddp.use_megatron_fsdp=true"], "ddp.use_megatron_fsdp is on, which cannot"),
        (["dist.use_torch_fsdp2=true"], "dist.use_torch_fsdp2 is on, which cannot"),
        (["mixed_precision=bf16_with_fp8_current_scaling_mixed"], "model.fp8 .* cannot"),
        (["model.dynamic_context_parallel=true"], "second set of groups"),
        (["dist.eval_context_parallel_size=2"], "evaluation is planned"),
    ]:
        with pytest.raises(DHPError, match=message):
            pretrain(enable(tiny_config("gpt"), *overrides), STEP_FUNCTIONS["gpt"])
    assert not torch.distributed.is_initialized()


def attention_of_a_models_own_is_refused(folder):
    class OwnCore(DotProductAttention):
        pass

    class OwnAttention(SelfAttention):
        pass

    for own in (OwnCore, OwnAttention):
        config = enable(tiny_config("gpt"), "dhp.cpu=true")
        config.model.transformer_layer_spec = spec = local_layer_spec(config.model)
        if own is OwnCore:
            spec.submodules.self_attention.submodules.core_attention = own
        else:
            spec.submodules.self_attention.module = own
        if not (child := os.fork()):  # Bridge can be set up once in a process
            try:
                pretrain(config, STEP_FUNCTIONS["gpt"])
            except DHPError as error:
                os._exit(0 if own.__name__ in str(error) else 1)
            finally:
                os._exit(2)
        assert os.waitpid(child, 0)[1] == 0


def sinks_are_converted_from_and_to_transformers(folder):
    join()
    install()
    config = TransformerConfig(num_layers=1, hidden_size=8, num_attention_heads=4, softmax_type="learnable")
    config.finalize()
    core, sinks, name = DHPAttention(config, 1), torch.arange(4.0), "model.layers.0.self_attn.sinks"
    core.config = config  # as Bridge's converter does for a module that has none
    mapping = GPTOSSBridge().mapping_registry().hf_to_megatron_lookup(name)
    assert mapping.megatron_param.endswith("core_attention.softmax_offset")
    assert mapping.megatron_to_hf(mapping.hf_to_megatron(sinks, core), core)[name].equal(sinks)


def the_section_survives_saving(folder):
    config = tiny_config("gpt")
    config.dataset = bridges_own_dataset(folder)
    enable(config, "dhp.solver=paper", "dhp.max_tokens_per_rank=64").to_yaml(file := f"{folder}/saved.yaml")
    assert load_config(file).dhp == config.dhp
    with pytest.raises(Exception, match="lost its dhp section"):
        sections.ConfigContainer.from_yaml(file)
    with pytest.raises(DHPError, match="did you mean 'solver'"):
        load_config(write(folder, Path(file).read_text().replace("solver:", "solvr:")))


def a_checkpoint_reloads_and_its_cleared_sizes_are_caught(checkpoint):
    saved = Path(checkpoint, "iter_0000002")
    assert "max_tokens_per_rank: 40" in (saved / "run_config.yaml").read_text()
    model = load_model_config(str(saved))[0]  # without the plugin
    model.finalize()
    install()
    with pytest.raises(DHPError, match="put them in mp_overrides"):
        load_megatron_model(str(saved), mp_overrides={"context_parallel_size": 4, "cp_comm_type": "a2a+p2p"})


def default_caps_are_lifted_and_cut_samples_are_reported(folder):
    config = tiny_config("qwen")
    encoder = QwenVLEnergonTaskEncoderConfig(hf_processor_path="unused", max_num_images=3)
    config.dataset = EnergonDatasetConfig(seq_length=70, micro_batch_size=1, task_encoder=encoder)
    enable(config)
    assert (encoder.max_num_frames, encoder.max_visual_tokens, encoder.max_num_images) == (None, None, 3)
    assert enable(config, "dataset.task_encoder.max_num_frames=60").dataset.task_encoder.max_num_frames == 60

    data, adapter = Conversations(0, media=True, packed=False), BridgeSamples(config, vision=True)
    batch = data.collate_fn([data[0], data[1]])
    assert [sample.size[:3] for sample in adapter(batch)] == [(70, 42, 168), (9, 2, 8)]
    cut = {key: value[:, :30] if torch.is_tensor(value) else value for key, value in batch.items()}
    with pytest.raises(DHPError, match=r"cut a sample at dataset\.seq_length"):
        list(adapter(cut))


def no_choice_of_data_and_no_checkpoint_is_lost(folder):
    with pytest.raises(DHPError, match=r"vlm\.video_fps is 1.*only pretrain_vlm\.py"):
        enable(tiny_config("gpt"), "vlm.video_fps=1")
    (saved := Path(folder, "earlier", "iter_0000001")).mkdir(parents=True)
    (saved / ".metadata").touch()
    for key, value in (("save", saved.parent), ("load", "mistyped"), ("pretrained_checkpoint", "mistyped")):
        with pytest.raises(DHPError, match=rf"checkpoint\.{key} is "):
            enable(tiny_config("gpt"), f"checkpoint.{key}={value}").validate()
    enable(tiny_config("gpt"), f"checkpoint.load={folder}/nemo_experiments/default/checkpoints").validate()
    with pytest.raises(DHPError, match="holds no checkpoint"):
        enable(tiny_config("gpt"), f"checkpoint.load={folder}/nemo_experiments/mistyped/checkpoints").validate()


def the_recipes_keys_are_bridges_own(folder):
    config = tiny_config("qwen")
    datasets = (bridges_own_dataset("mock"), sections.GPTDatasetConfig)
    ours = ("dhp.", "vlm.", *(f"model.{feature.name}" for feature in UNSUPPORTED))
    for key in known_keys():
        section, _, name = key.partition(".")
        owners = datasets if section == "dataset" else (getattr(config, section, None),)
        assert key.startswith(ours) or not name or any(hasattr(owner, name) for owner in owners), key

    os.environ["WORLD_SIZE"] = "16"
    dimensions = {
        "long-context-sft": (32, 32),
        "qwen3-vl-2b": (28, 16),
        "qwen3-vl-4b": (36, 32),
        "qwen3-vl-8b": (36, 32),
    }
    overlays = [name for name in shipped_recipes() if name.startswith(("cluster", "ascend", "static"))]
    for name, (layers, heads) in dimensions.items():
        for overlay in overlays:
            config = tiny_config("qwen" if "qwen" in name else "gpt")
            config.model.num_layers, config.model.num_attention_heads, config.model.num_query_groups = layers, heads, 8
            sections.runtime_config_update(enable(config, name, overlay))
            assert config.dhp.enabled == ("static" not in overlay) and config.model.bf16


def bridges_qwen3_vl_recipe_takes_ours(folder):
    """Its model comes from the hub, so a small one with the same layers and heads stands in."""
    for name in ("recipes", "recipes.qwen_vl", "recipes.qwen_vl.h100"):  # each would import every other recipe
        package = sys.modules[f"megatron.bridge.{name}"] = types.ModuleType(name)
        package.__path__ = [str(Path(sections.__file__).parents[1].joinpath(*name.split(".")))]
    recipes = importlib.import_module("megatron.bridge.recipes.qwen_vl.h100.qwen3_vl")
    model = tiny_config("qwen").model
    model.num_layers, model.num_attention_heads, model.num_query_groups = 36, 32, 8
    model.calculate_per_token_loss = False
    recipes.AutoBridge = mock.Mock(**{"from_hf_pretrained.return_value.to_megatron_provider.return_value": model})
    os.environ["WORLD_SIZE"] = "8"
    config = enable(recipes.qwen3_vl_8b_sft_2gpu_h100_bf16_config(), "qwen3-vl-8b", "cluster-8")
    sections.runtime_config_update(config)
    assert (config.dataset.seq_length, config.data_parallel_size, config.scheduler.lr_decay_iters) == (131072, 4, 1000)
    assert config.model.calculate_per_token_loss and not config.ddp.average_in_collective
