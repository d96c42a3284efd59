DHPConfig:
  a2a_size: null
  calibrate: false
  calibrate_only: false
  cpu: false
  enabled: false
  kernel: auto
  max_tokens_per_rank: null
  profile: null
  solver: default
  static_degree: null
  step_log: null
DataSettings: media_root video_fps video_min_frames video_max_frames video_min_pixels video_max_pixels image_min_pixels
  image_max_pixels image_min_tiles image_max_tiles bad_samples long_samples broken_media index_cache index_workers
commands:
  bench: --help --json --ranks --batches --rounds --output
  calibrate: --help --output --ranks
  check: --help --world-size --dhp --dhp-solver --dhp-max-tokens-per-rank --dhp-static-degree --dhp-a2a-size --dhp-kernel
    --dhp-calibrate --dhp-calibrate-only --dhp-profile --dhp-step-log --dhp-cpu --dhp-config --media-root --video-fps
    --video-min-frames --video-max-frames --video-min-pixels --video-max-pixels --image-min-pixels --image-max-pixels
    --image-min-tiles --image-max-tiles --bad-samples --long-samples --broken-media --index-cache --index-workers
  demo: --help --ranks --steps --output --data
  export: --help --output --hf-model --iteration --dtype
  index: --help --hf-model --max-tokens --decode --media-root --video-fps --video-min-frames --video-max-frames
    --video-min-pixels --video-max-pixels --image-min-pixels --image-max-pixels --image-min-tiles --image-max-tiles
    --bad-samples --long-samples --broken-media --index-cache --index-workers
  pipeline: --help
  pipeline backtrack: --help --model --site --summary --cut --output --json
  pipeline forward: --help --model --site --summary --output
  pipeline plan: --help --stages --megatron --replicas --pre-partition --draw --json
  plan: --help --output --solver
  report: --help --step --output
  simulate: --help --steps --seed --output --json --skip-megatron --model --recompute --freeze-encoder --profile
    --device --world-size --devices-per-node --within-node --between-nodes --global-batch-size --max-tokens-per-rank
    --max-tokens --tp --pp --ep --virtual-stages --video-fps --tokens-per-frame --source-fps --media-root --video-fps
    --video-min-frames --video-max-frames --video-min-pixels --video-max-pixels --image-min-pixels --image-max-pixels
    --image-min-tiles --image-max-tiles --bad-samples --long-samples --broken-media --index-cache --index-workers
  verify: --help --device --kernel --dtype --heads --kv-heads --head-dim --max-shapes --tokens --message-mb --skip-speed
    --no-communication --timeout --report
recipe_keys: dhp.enabled dhp.solver dhp.max_tokens_per_rank dhp.static_degree dhp.a2a_size dhp.kernel dhp.calibrate
  dhp.calibrate_only dhp.profile dhp.step_log dhp.cpu model.dynamic_context_parallel model.hybrid_context_parallel
  model.sequence_packing_scheduler model.cuda_graph_impl model.enable_cuda_graph model.external_cuda_graph model.attention_dropout
  model.window_size model.softmax_type model.attn_logit_softcapping model.qk_clip model.log_max_attention_logit
  model.multi_latent_attention model.attention_cp_layout model.experimental_attention_variant model.linear_attention_freq
  model.hybrid_layer_pattern model.hybrid_override_pattern model.is_hybrid_model model.mtp_num_layers model.enable_mhc_connections
  dist.use_torch_fsdp2 ddp.use_megatron_fsdp model.fp8 model.fp4 model.tp_comm_overlap model.defer_embedding_wgrad_compute
  model.overlap_moe_expert_parallel_comm model.moe_expert_capacity_factor model.moe_expert_rank_capacity_factor
  validation.full_validation validation.multiple_validation_sets model.tensor_model_parallel_size model.pipeline_model_parallel_size
  model.virtual_pipeline_model_parallel_size model.context_parallel_size model.expert_model_parallel_size model.expert_tensor_parallel_size
  model.num_layers_in_first_pipeline_stage model.num_layers_in_last_pipeline_stage model.seq_length model.recompute_num_layers
  model.num_layers model.hidden_size model.ffn_hidden_size model.num_attention_heads model.num_query_groups model.kv_channels
  model.vocab_size model.make_vocab_size_divisible_by model.rotary_base model.num_moe_experts model.moe_router_topk
  model.moe_ffn_hidden_size model.moe_shared_expert_intermediate_size model.hidden_dropout model.layernorm_epsilon
  model.init_method_std model.rotary_percent model.rope_scaling_factor model.moe_aux_loss_coeff model.moe_z_loss_coeff
  model.sequence_parallel model.calculate_per_token_loss model.gated_linear_unit model.add_bias_linear model.add_qkv_bias
  model.qk_layernorm model.share_embeddings_and_output_weights model.rope_scaling model.attention_softmax_in_fp32
  model.apply_rope_fusion model.masked_softmax_fusion model.bias_dropout_fusion model.gradient_accumulation_fusion
  model.cross_entropy_loss_fusion model.moe_grouped_gemm model.moe_permute_fusion model.moe_router_pre_softmax model.use_cpu_initialization
  model.account_for_embedding_in_pipeline_split model.account_for_loss_in_pipeline_split model.freeze_language_model
  model.freeze_vision_model model.freeze_vision_projection model.hf_model_id model.normalization model.position_embedding_type
  model.transformer_impl model.pipeline_model_parallel_layout model.moe_token_dispatcher_type model.moe_router_load_balancing_type
  model.moe_router_dtype model.attention_backend model.cp_comm_type model.hierarchical_context_parallel_sizes model.recompute_modules
  model.activation_func model.recompute_granularity model.recompute_method train.global_batch_size train.micro_batch_size
  train.train_iters train.train_samples train.exit_interval train.exit_duration_in_mins train.manual_gc_interval
  train.empty_unused_memory_level train.manual_gc train.exit_signal_handler train.step_batch_size_schedule train.iterations_to_skip
  validation.eval_iters validation.eval_interval validation.eval_global_batch_size validation.eval_micro_batch_size
  validation.skip_train optimizer.lr optimizer.min_lr optimizer.weight_decay optimizer.clip_grad optimizer.adam_beta1
  optimizer.adam_beta2 optimizer.adam_eps optimizer.loss_scale optimizer.initial_loss_scale optimizer.use_distributed_optimizer
  optimizer.use_precision_aware_optimizer optimizer.optimizer_cpu_offload optimizer.optimizer scheduler.lr_decay_iters
  scheduler.lr_decay_samples scheduler.lr_warmup_iters scheduler.lr_warmup_samples scheduler.lr_wsd_decay_iters
  scheduler.lr_warmup_fraction scheduler.lr_warmup_init scheduler.start_weight_decay scheduler.end_weight_decay
  scheduler.override_opt_param_scheduler scheduler.use_checkpoint_opt_param_scheduler scheduler.lr_decay_style scheduler.lr_wsd_decay_style
  scheduler.weight_decay_incr_style ddp.use_distributed_optimizer ddp.overlap_grad_reduce ddp.overlap_param_gather
  ddp.bucket_size dataset.seq_length dataset.num_workers dataset.split dataset.dataloader_type dataset.data_path
  tokenizer.tokenizer_type tokenizer.tokenizer_model tokenizer.vocab_file tokenizer.merge_file tokenizer.vocab_size
  checkpoint.save checkpoint.load checkpoint.pretrained_checkpoint checkpoint.ckpt_format checkpoint.save_interval
  checkpoint.ckpt_step checkpoint.finetune checkpoint.async_save checkpoint.load_optim checkpoint.load_rng checkpoint.save_optim
  checkpoint.save_rng logger.log_interval logger.tensorboard_log_interval logger.timing_log_level logger.log_throughput
  logger.log_params_norm logger.log_timers_to_tensorboard logger.log_memory_to_tensorboard logger.tensorboard_dir
  logger.wandb_project logger.wandb_exp_name logger.wandb_entity logger.wandb_save_dir dist.distributed_timeout_minutes
  dist.distributed_backend dist.use_tp_pp_dp_mapping rng.seed rerun_state_machine.rerun_mode rerun_state_machine.check_for_nan_in_loss
  rerun_state_machine.check_for_spiky_loss vlm.random_init vlm.recompute_encoder vlm.train_data_path vlm.valid_data_path
  vlm.media_root vlm.video_fps vlm.video_min_frames vlm.video_max_frames vlm.video_min_pixels vlm.video_max_pixels
  vlm.image_min_pixels vlm.image_max_pixels vlm.image_min_tiles vlm.image_max_tiles vlm.bad_samples vlm.long_samples
  vlm.broken_media vlm.index_cache vlm.index_workers mixed_precision
recipes: ascend-910b cluster-16 cluster-32 cluster-64 cluster-8 demo internvl3-2b internvl3-8b long-context-sft
  qwen3-vl-2b qwen3-vl-4b qwen3-vl-8b static-a2a-p2p
training_flags: --help --dhp --dhp-solver --dhp-max-tokens-per-rank --dhp-static-degree --dhp-a2a-size --dhp-kernel
  --dhp-calibrate --dhp-calibrate-only --dhp-profile --dhp-step-log --dhp-cpu --hf-model --random-init --freeze-encoder
  --freeze-projector --freeze-language-model --recompute-encoder --media-root --video-fps --video-min-frames --video-max-frames
  --video-min-pixels --video-max-pixels --image-min-pixels --image-max-pixels --image-min-tiles --image-max-tiles
  --bad-samples --long-samples --broken-media --index-cache --index-workers --dhp-config
