# Fine-tunes InternVL3 8B on images and video, under pretrain_vlm.py. Add your data.

model:
  hf_model_id: OpenGVLab/InternVL3-8B-hf
  # The checkpoint's own, stated so that `megatron-dhp check` needs no download.
  num_layers: 28
  num_attention_heads: 28
  num_query_groups: 4

  seq_length: 32768  # the longest sample, and all the positions that the checkpoint was trained on
  attention_dropout: 0.0
  tensor_model_parallel_size: 2
  sequence_parallel: true
  calculate_per_token_loss: true

train:
  train_iters: 1000
  global_batch_size: 64
  micro_batch_size: 1

optimizer:
  lr: 1.0e-5
  min_lr: 1.0e-6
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

dhp:
  enabled: true

vlm:
  recompute_encoder: true
  video_max_frames: 112  # 28,672 tokens, 7/8 of seq_length; the rest is for labels and text
