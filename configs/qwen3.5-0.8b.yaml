# Fine-tunes Qwen3.5 0.8B on images and video, under pretrain_vlm.py, on 8 or more devices of 80 GB. Add your data.

model:
  hf_model_id: Qwen/Qwen3.5-0.8B
  # The checkpoint's own, stated so that `megatron-dhp check` needs no download.
  num_layers: 24
  num_attention_heads: 8
  num_query_groups: 2

  seq_length: 131072  # the longest sample; nothing is padded to it
  attention_dropout: 0.0
  tensor_model_parallel_size: 1
  sequence_parallel: false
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
  # A token stands for 2,048 pixels of video.
  video_max_pixels: 234881024  # 114,688 tokens, 7/8 of seq_length; the rest is for timestamps and text
  video_max_frame_pixels: 786432  # 768 tokens a pair of frames, so that short clips stay short
