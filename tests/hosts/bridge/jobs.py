"""Tiny recipes for Bridge's own `pretrain`, with DHP or without. It runs in the ranks."""

import dataclasses
import functools
import json
from dataclasses import dataclass

import torch
import transformers
from megatron.bridge import AutoBridge
from megatron.bridge.data.base import DatasetProvider
from megatron.bridge.data.collators.sequence import prepare_sequence_batch
from megatron.bridge.data.sft_processing import PromptCompletionSFTPreprocessingConfig
from megatron.bridge.models.gpt.gpt_builder import GPTModelConfig
from megatron.bridge.models.gpt_provider import GPTModelProvider, local_layer_spec
from megatron.bridge.models.mla_provider import MLAModelProvider
from megatron.bridge.models.qwen_vl import qwen3_vl_step
from megatron.bridge.models.qwen_vl.qwen3_vl_provider import Qwen3VLModelProvider
from megatron.bridge.models.transformer_config import TransformerConfig
from megatron.bridge.peft.lora import LoRA
from megatron.bridge.training import config as sections
from megatron.bridge.training import gpt_step, vlm_step
from megatron.bridge.training.callbacks import CallbackManager
from megatron.bridge.training.pretrain import pretrain
from megatron.bridge.training.utils.pg_utils import get_pg_collection
from megatron.bridge.training.utils.visual_inputs import GenericVisualInputs
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.tokenizers.text.libraries.null_tokenizer import NullTokenizer
from transformers.models.qwen3_vl.configuration_qwen3_vl import Qwen3VLVisionConfig

from megatron_dhp.bridge import enable
from megatron_dhp.hosts.bridge import cpu
from tests.delta_nets import stand_in_for_fla
from tests.hosts.bridge.stand_ins import local_gemma_layer, use_local_layers
from tests.latent_attention import stand_in_for_the_engines_attention
from tests.recomputing import vary_recompute

VOCABULARY, LONGEST, BATCH, STEPS = 128, 96, 6, 4
START, END, IMAGE, VIDEO = 120, 121, 122, 123
LENGTHS = (70, 9, 5, 23, 3, 12, 41)
# Weighed by the main loss's tokens, Megatron's own gradients do not depend on its micro-batches.
PREDICTING = dict(mtp_num_layers=1, mtp_loss_scaling_factor=2.0, mtp_normalize_loss_by_main_tokens=True)
STEP_FUNCTIONS = {"gpt": gpt_step.forward_step, "vlm": vlm_step.forward_step, "qwen": qwen3_vl_step.forward_step}


class Conversations:
    """Text of very different lengths; with `media`, a clip, an image, both or neither before the answer."""

    def __init__(self, seed, media, packed, alike=False):
        self.seed, self.media, self.packed, self.alike = seed, media, packed, alike

    def __len__(self):
        return 20 * BATCH

    def __getitem__(self, index):
        chance = torch.Generator().manual_seed(self.seed + index)
        length, tokens, media = LENGTHS[index % len(LENGTHS)], [7], {}
        if self.alike:  # two clips, whose placeholders are the same, each with several answers
            length, chance = 50 + index % 7, torch.Generator().manual_seed(index % 2)
        if self.media and length > 20:
            pairs = length // 10
            tokens += [8, START, *[VIDEO] * 6, END] * pairs
            media |= {"pixel_values_videos": torch.randn(pairs * 24, 24, generator=chance)}
            media |= {"video_grid_thw": torch.tensor([[pairs, 4, 6]])}
        if self.media and length in (9, 23):
            tokens += [START, *[IMAGE] * 2, END]
            media |= {"pixel_values": torch.randn(8, 24, generator=chance), "image_grid_thw": torch.tensor([[1, 4, 2]])}
        if self.alike:
            chance.manual_seed(self.seed + index)
        prompt = max(len(tokens), length // 3)
        tokens += torch.randint(START, (length + 1 - len(tokens),), generator=chance).tolist()
        return torch.tensor(tokens), (torch.arange(length) >= prompt - 1).float(), media

    def collate_fn(self, samples):
        pad = functools.partial(torch.nn.utils.rnn.pad_sequence, batch_first=True)
        batch = {
            "input_ids" if self.media else "tokens": pad([tokens[:-1] for tokens, _, _ in samples]),
            "labels": pad([tokens[1:] for tokens, _, _ in samples]),
            "loss_mask": pad([mask for _, mask, _ in samples]),
            "position_ids": pad([torch.arange(len(mask)) for _, mask, _ in samples]),
            "attention_mask": pad([torch.ones(len(mask), dtype=torch.long) for _, mask, _ in samples]),
        }
        prepare_sequence_batch(
            batch,
            sequence_length=LONGEST,
            pad_to_multiple_of=8,
            enable_in_batch_packing=self.packed,
            in_batch_packing_pad_to_multiple_of=4,
        )
        if self.media:
            keys = {key for _, _, media in samples for key in media}
            joined = {key: torch.cat([media[key] for _, _, media in samples if key in media]) for key in keys}
            batch["visual_inputs"] = GenericVisualInputs(**joined)
        return batch


class Stream:
    """A loader whose place is its own state, as Energon's is."""

    def __init__(self, data, group):
        self.data, self.readers, self.place = data, group.size(), group.rank()

    def __next__(self):
        self.place += self.readers
        return self.data.collate_fn([self.data[self.place - self.readers]])

    def save_state(self):
        return {"place": self.place}

    def restore_state(self, state):
        self.place = state["place"]


@dataclass(kw_only=True)
class Data(DatasetProvider):
    media: bool
    packed: bool = False
    alike: bool = False
    seq_length: int = LONGEST

    def build_datasets(self, context):
        splits = [Conversations(seed, self.media, self.packed, self.alike) for seed in (0, 1000)]
        if self.dataloader_type == "external":
            splits = [Stream(split, context.pg_collection.dp) for split in splits]
        return *splits, None


def qwen3_5(kind):
    """As Bridge's recipes get it, but for what needs Transformer Engine or is refused."""
    text = dict(
        num_hidden_layers=4, layer_types=["linear_attention", "full_attention"] * 2, hidden_size=32,
        num_attention_heads=4, num_key_value_heads=2, head_dim=16, vocab_size=VOCABULARY, rms_norm_eps=1e-2,
        linear_num_key_heads=2, linear_num_value_heads=4, linear_key_head_dim=8, linear_value_head_dim=8,
        rope_parameters=dict(rope_type="default", rope_theta=100, partial_rotary_factor=0.5, mrope_section=[2, 1, 1]),
        initializer_range=0.2, max_position_embeddings=LONGEST, dtype="float32",
    )  # fmt: skip
    if kind == "moe":
        sizes = dict(num_experts=4, num_experts_per_tok=2, moe_intermediate_size=16, shared_expert_intermediate_size=16)
        source = transformers.Qwen3_5MoeTextConfig(**text, **sizes, architectures=["Qwen3_5MoeForCausalLM"])
    else:
        tower = dict(
            depth=1, hidden_size=16, intermediate_size=32, num_heads=2, patch_size=2, out_hidden_size=32,
            num_position_embeddings=16,
        )  # fmt: skip
        source = transformers.Qwen3_5Config(
            text_config=text | {"intermediate_size": 48}, vision_config=tower, image_token_id=IMAGE,
            video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=END,
            architectures=["Qwen3_5ForConditionalGeneration"],
        )  # fmt: skip
    model = AutoBridge.from_hf_config(source).get_model_config()
    model.layernorm_zero_centered_gamma = model.cross_entropy_loss_fusion = False
    for name, value in PREDICTING.items():
        setattr(model, name, value)
    model.moe_router_load_balancing_type, model.moe_aux_loss_coeff = "none", 0.0
    model.seq_length, model.calculate_per_token_loss, model.pipeline_dtype = LONGEST, True, torch.float32
    return model


def windowed(family):
    """As Bridge converts their configs, but in fp32 and without Transformer Engine."""
    sizes = dict(
        num_hidden_layers=2, hidden_size=32, intermediate_size=16, num_attention_heads=4, num_key_value_heads=2,
        head_dim=16, vocab_size=VOCABULARY, sliding_window=7, initializer_range=0.2, dtype="float32",
    )  # fmt: skip
    if family == "gpt_oss":
        source = transformers.GptOssConfig(
            **sizes, num_local_experts=4, num_experts_per_tok=2, architectures=["GptOssForCausalLM"]
        )
        model = AutoBridge.from_hf_config(source).get_model_config()
    else:
        source = transformers.Gemma3TextConfig(**sizes, query_pre_attn_scalar=9, architectures=["Gemma3ForCausalLM"])
        model = AutoBridge.from_hf_config(source).to_megatron_provider(load_weights=False)
        model.interleaved_attn_pattern, model.transformer_layer_spec = (1, 1), local_gemma_layer
    model.bf16 = model.layernorm_zero_centered_gamma = model.cross_entropy_loss_fusion = False
    model.params_dtype = model.pipeline_dtype = model.autocast_dtype = torch.float32
    model.seq_length, model.calculate_per_token_loss = LONGEST, True
    return model


def tiny_config(family):
    language = dict(
        num_layers=4, hidden_size=32, ffn_hidden_size=48, num_attention_heads=4,
        num_query_groups=4 if family == "qwen" else 2, kv_channels=16,
        vocab_size=VOCABULARY, seq_length=LONGEST, normalization="RMSNorm", gated_linear_unit=True,
        activation_func=torch.nn.functional.silu, add_bias_linear=False, hidden_dropout=0.0, attention_dropout=0.0,
        init_method_std=0.2, cross_entropy_loss_fusion=False, calculate_per_token_loss=True,
        pipeline_dtype=torch.float32,
    )  # fmt: skip
    if family.endswith("3.5"):
        model = qwen3_5(family.removesuffix("3.5"))
    elif family in ("gpt_oss", "gemma3_text"):
        model = windowed(family)
    elif family == "deepseek":
        latent = dict(q_lora_rank=12, kv_lora_rank=8, qk_head_dim=8, qk_pos_emb_head_dim=4, v_head_dim=6)
        model = MLAModelProvider(
            **language | dict(num_layers=2, num_query_groups=4, rope_type="rope", rotary_scaling_factor=1.0),
            **latent,
            **PREDICTING,
            position_embedding_type="rope",
            transformer_layer_spec=lambda config: get_gpt_layer_local_spec(
                qk_layernorm=True, multi_latent_attention=True, normalization="RMSNorm"
            ),
            qk_layernorm=True,
        )
    elif family == "qwen":
        tower = Qwen3VLVisionConfig(
            depth=2, deepstack_visual_indexes=[0, 1], hidden_size=16, intermediate_size=32, num_heads=2, patch_size=2,
            out_hidden_size=32, num_position_embeddings=16,
        )  # fmt: skip
        tokens = dict(image_token_id=IMAGE, video_token_id=VIDEO, vision_start_token_id=START, vision_end_token_id=END)
        model = Qwen3VLModelProvider(
            **language, **tokens, vision_config=tower, mrope_section=[4, 2, 2], rotary_base=100
        )
    else:
        experts = (
            dict(
                num_moe_experts=4,
                moe_router_topk=2,
                moe_token_dispatcher_type="alltoall",
                moe_router_load_balancing_type="none",
            )
            if family == "moe"
            else {}
        )
        model = GPTModelProvider(
            **language, **experts, position_embedding_type="rope", transformer_layer_spec=local_layer_spec
        )
    return sections.ConfigContainer(
        model=model,
        train=sections.TrainingConfig(train_iters=STEPS, global_batch_size=BATCH, micro_batch_size=1),
        validation=sections.ValidationConfig(eval_iters=1, eval_interval=3),
        optimizer=sections.OptimizerConfig(lr=3e-3, min_lr=0.0, adam_eps=1e-5, weight_decay=0.0),
        scheduler=sections.SchedulerConfig(lr_decay_style="constant", start_weight_decay=0.0, end_weight_decay=0.0),
        dataset=Data(
            media=family.startswith("qwen"),
            dataloader_type="single",
            num_workers=0,
            persistent_workers=False,
            pin_memory=False,
        ),
        tokenizer=sections.TokenizerConfig(tokenizer_type="NullTokenizer", vocab_size=VOCABULARY - 1),
        checkpoint=sections.CheckpointConfig(),
        logger=sections.LoggerConfig(log_interval=1),
        dist=sections.DistributedInitConfig(distributed_timeout_minutes=1),
    )


def as_builder_config(provider):
    """The other way in which Bridge's recipes describe a model."""
    names = [field.name for field in dataclasses.fields(TransformerConfig) if field.init]
    transformer = TransformerConfig(**{name: getattr(provider, name) for name in names})
    own = ("vocab_size", "seq_length", "position_embedding_type", "share_embeddings_and_output_weights")
    return GPTModelConfig(
        transformer=transformer,
        transformer_layer_spec=local_layer_spec(provider),
        **{name: getattr(provider, name) for name in own},
    )


def bridges_own_dataset(name):
    """Mock pretraining data, or the prompts and answers in the folder `name`."""
    loading = dict(num_workers=1, pin_memory=False)
    if name != "mock":
        NullTokenizer.eos_id = VOCABULARY - 1
        columns = PromptCompletionSFTPreprocessingConfig(prompt_column="input", completion_column="output")
        return sections.GPTSFTDatasetConfig(
            dataset_root=name, seq_length=LONGEST, do_test=False, preprocessing=columns, **loading
        )
    resets = dict(reset_attention_mask=False, reset_position_ids=False, eod_mask_loss=False)
    return sections.MockGPTDatasetConfig(
        seq_length=LONGEST,
        random_seed=1,
        split="8,1,1",
        dataloader_type="single",
        data_sharding=False,
        **resets,
        **loading,
    )


def train(family, step, settings, dhp=True):
    """What Bridge's callbacks saw. Without `dhp`, nothing of the plugin is in place but its stand-ins for CUDA."""
    use_local_layers()
    config = tiny_config(family)
    if settings.pop("builder", False):
        config.model = as_builder_config(config.model)
    if settings.pop("lora", False):
        config.peft = LoRA(dim=4, alpha=1, lora_B_init_method="xavier")
    if "dataset" in settings:
        config.dataset = bridges_own_dataset(settings.pop("dataset"))
    if dhp:
        enable(config, "dhp.cpu=true", *(f"{key}={json.dumps(value)}" for key, value in settings.items()))
    else:
        if family == "deepseek":
            stand_in_for_the_engines_attention()
        cpu.enable(config)
        stand_in_for_fla()
        for key, value in settings.items():
            setattr(getattr(config, key.partition(".")[0]), key.partition(".")[2], value)
    seen, callbacks = {"steps": {}, "validation": []}, CallbackManager()
    if settings.get("dhp.recompute") == "auto":
        seen["second passes"] = vary_recompute()

    def after_step(context):
        if context.loss_dict:
            seen["steps"][context.state.train_state.step + 1] = (
                float(context.loss_dict["lm loss"]),
                float(context.grad_norm),
            )

    def after_evaluation(context):
        seen["validation"] += [float(loss) for loss in context.total_loss_dict.values()]

    def after_training(context):
        hierarchy = getattr(get_pg_collection(context.model), "hcp", None) or ()
        seen["hierarchy"] = [torch.distributed.get_process_group_ranks(group) for group in hierarchy]
        seen["operations"] = context.state.train_state.floating_point_operations_so_far

    callbacks.register("on_train_step_end", after_step)
    callbacks.register("on_eval_end", after_evaluation)
    callbacks.register("on_train_end", after_training)
    pretrain(config, STEP_FUNCTIONS[step], callbacks)
    return seen
