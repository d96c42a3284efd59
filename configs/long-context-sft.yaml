# Fine-tunes a Llama 3.1 8B on conversations of up to 128K tokens, under pretrain_gpt.py or Megatron-Bridge.
# Add your data, tokenizer and checkpoint.

model:
  num_layers: 32
  hidden_size: 4096
  ffn_hidden_size: 14336
  num_attention_heads: 32
  num_query_groups: 8
  normalization: RMSNorm
  layernorm_epsilon: 1.0e-5
  gated_linear_unit: true
  activation_func: silu
  add_bias_linear: false
  share_embeddings_and_output_weights: false
  position_embedding_type: rope
  rotary_base: 500000
  rope_scaling: true
  rope_scaling_factor: 8.0

  seq_length: 131072  # the longest sample
  hidden_dropout: 0.0
  attention_dropout: 0.0
  tensor_model_parallel_size: 2
  sequence_parallel: true
  calculate_per_token_loss: true

train:
  train_iters: 1000
  global_batch_size: 64
  micro_batch_size: 1

optimizer:
  lr: 5.0e-6
  min_lr: 5.0e-7
  clip_grad: 1.0
  use_distributed_optimizer: true

scheduler:
  lr_decay_style: cosine
  lr_decay_iters: null  # follows train.train_iters
  lr_warmup_iters: 0
  lr_warmup_fraction: 0.03

mixed_precision: bf16_mixed

checkpoint:
  save_interval: 200

logger:
  log_interval: 1

dhp:
  enabled: true
