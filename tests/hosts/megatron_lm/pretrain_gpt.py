"""A training script in the form of Megatron-LM's own, for megatron-core 0.17 and 0.21. It knows nothing of DHP."""

import inspect
from functools import partial

import numpy as np
import torch
from megatron.core import mpu, utils
from megatron.core.datasets.blended_megatron_dataset_builder import BlendedMegatronDatasetBuilder
from megatron.core.datasets.gpt_dataset import GPTDataset, GPTDatasetConfig
from megatron.core.datasets.utils import Split
from megatron.core.enums import ModelType
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_layer_local_spec
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.rerun_state_machine import get_rerun_state_machine
from megatron.core.utils import get_attr_wrapped_model, get_batch_on_this_cp_rank
from megatron.training import arguments, get_args, get_tokenizer, global_vars, pretrain
from megatron.training.datasets.sft_dataset import SFTDataset
from megatron.training.utils import is_first_or_last_pipeline_stage

NEW = hasattr(utils, "get_batch_on_this_tp_rank")
if NEW:
    from megatron.core.utils import get_batch_on_this_tp_rank
else:
    from megatron.training.utils import get_batch_on_this_tp_rank

KEYS = ("tokens", "labels", "loss_mask", "attention_mask", "position_ids", "cu_seqlens", "max_seqlen")
IGNORED, ITEMS = -100, 128


class Words:
    """Stands in for a chat tokenizer. A conversation's one message holds its tokens; the first two are the prompt."""

    eod, pad, vocab_size, unique_identifiers = 1, 0, 64, ()

    def tokenize_conversation(self, conversation, **unused):
        tokens = conversation[0]["content"]
        return tokens, np.where(np.arange(len(tokens)) < 2, IGNORED, tokens)


def conversations(seed):
    """Items of one to three conversations. Every fifth has a long one."""
    random = np.random.default_rng(seed)
    for item in range(ITEMS):
        lengths = random.integers(4, 12, 1 + item % 3)
        lengths[0] += 36 * (item % 5 == 0)
        yield [{"role": "system", "content": 2 + random.integers(0, 60, n) ** 2 // 60} for n in lengths]


def is_packed():
    return get_args().sft or getattr(get_args(), "dataloader_inter_document_masking", False)


def datasets_provider(sample_counts, vp_stage=None):
    args, chats, options = get_args(), SFTDataset if get_args().sft else None, {}
    if NEW:
        options["inter_document_masking"] = args.dataloader_inter_document_masking
    if getattr(args, "use_varlen_dataset", False):
        from megatron.training.datasets.varlen_dataset import VarlenDataset as chats

        options["varlen_sbhd_validation"] = args.varlen_sbhd_validation
    config = GPTDatasetConfig(
        random_seed=args.seed,
        sequence_length=args.seq_length,
        blend=(args.data_path, None) if args.data_path else None,
        split="8,1,1",
        tokenizer=Words() if chats else get_tokenizer(),
        reset_position_ids=args.reset_position_ids,
        reset_attention_mask=args.reset_attention_mask,
        eod_mask_loss=args.eod_mask_loss,
        create_attention_mask=args.create_attention_mask_in_dataloader,
        context_parallel_size=args.context_parallel_size,
        **options,
    )

    def is_built_here():
        return mpu.get_tensor_model_parallel_rank() == 0 and (is_packed() or is_first_or_last_pipeline_stage(vp_stage))

    if not chats:
        return BlendedMegatronDatasetBuilder(GPTDataset, sample_counts, is_built_here, config).build()
    return [
        chats(list(conversations(split.value)), None, np.arange(ITEMS), ITEMS, split, config)
        if is_built_here() and count
        else None
        for split, count in zip(Split, sample_counts, strict=True)
    ]


def model_provider(pre_process=True, post_process=True, vp_stage=None, config=None, pg_collection=None, kind=GPTModel):
    args = get_args()
    return kind(
        config or arguments.core_transformer_config_from_args(args),
        get_gpt_layer_local_spec(args.num_experts, normalization=args.normalization),
        args.vocab_size + 1,
        args.max_position_embeddings,
        pre_process=pre_process,
        post_process=post_process,
        share_embeddings_and_output_weights=not args.untie_embeddings_and_output_weights,
        position_embedding_type=args.position_embedding_type,
        rotary_percent=args.rotary_percent,
        vp_stage=vp_stage,
        pg_collection=pg_collection,
    )


def get_batch(data_iterator, vp_stage):
    args, tp_rank = get_args(), mpu.get_tensor_model_parallel_rank()
    if not is_first_or_last_pipeline_stage(vp_stage) and not is_packed():
        return dict.fromkeys(KEYS)
    if not NEW:
        batch = get_batch_on_this_tp_rank(data_iterator)
        bounds = {key: batch.pop(key) for key in ("cu_seqlens", "max_seqlen", "local_cp_size")}
        return get_batch_on_this_cp_rank(batch) | bounds
    item = next(data_iterator) if tp_rank == 0 else {}
    batch = get_batch_on_this_tp_rank(
        {key: item.get(key) for key in (*KEYS, "cu_seqlens_padded", "local_cp_size")},
        broadcast_src_rank=mpu.get_tensor_model_parallel_src_rank(),
        broadcast_group=mpu.get_tensor_model_parallel_group(),
        has_cu_seqlens=is_packed(),
        dynamic_cp=False,
        create_attention_mask_in_dataloader=args.create_attention_mask_in_dataloader,
        cp_size=args.context_parallel_size,
        tp_rank=tp_rank,
        micro_batch_size=args.micro_batch_size,
        seq_length=args.seq_length,
        mtp_on_this_rank=False,
        pipeline_model_parallel_size=args.pipeline_model_parallel_size,
        is_pipeline_first_stage=mpu.is_pipeline_first_stage(),
        is_pipeline_last_stage=mpu.is_pipeline_last_stage(),
    )
    batch = utils.flatten_batch_for_packed_sequences(batch)
    return get_batch_on_this_cp_rank(batch, dynamic_cp=False, cp_group=mpu.get_context_parallel_group())


def loss_func(loss_mask, losses):
    loss, count = (losses.float() * loss_mask).sum(), loss_mask.sum()
    get_rerun_state_machine().validate_result(loss, torch.isnan, "the loss is NaN", tolerance=0.0, fatal=True)
    return loss, count.int(), {"lm loss": torch.stack([loss.detach(), count])}


def forward_step(data_iterator, model):
    batch, params = get_batch(data_iterator, get_attr_wrapped_model(model, "vp_stage")), None
    if batch["cu_seqlens"] is not None:
        bounds, longest = batch["cu_seqlens"][0], int(batch["max_seqlen"])
        params = PackedSeqParams("thd", bounds, bounds, max_seqlen_q=longest, max_seqlen_kv=longest)
    inputs = [batch[key] for key in ("tokens", "position_ids", "attention_mask")]
    mask = {"loss_mask": batch["loss_mask"]} if get_args().mtp_num_layers else {}
    return model(*inputs, labels=batch["labels"], packed_seq_params=params, **mask), partial(
        loss_func, batch["loss_mask"]
    )


def main(datasets=datasets_provider, model=model_provider, step=forward_step, extra_arguments=None):
    datasets.is_distributed = True
    call = {"model_provider": model, "model_type": ModelType.encoder_or_decoder, "forward_step_func": step}
    if "cfg_container" not in inspect.signature(pretrain).parameters:
        return pretrain(datasets, extra_args_provider=extra_arguments, **call)
    from megatron.training.argument_utils import pretrain_cfg_container_from_args

    container = pretrain_cfg_container_from_args(arguments.parse_and_validate_args(extra_arguments))
    global_vars.set_run_config(container)
    return pretrain(container, datasets, **call)


if __name__ == "__main__":
    main()
