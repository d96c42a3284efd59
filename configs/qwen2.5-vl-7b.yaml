# Fine-tunes Qwen2.5-VL 7B on images and video, under pretrain_vlm.py, on 8 or more devices of 80 GB. Add your data.

model:
  hf_model_id: Qwen/Qwen2.5-VL-7B-Instruct
  # The checkpoint's own, stated so that `megatron-dhp check` needs no download.
  num_layers: 28
  num_attention_heads: 28
  num_query_groups: 4

  seq_length: 128000  # the longest sample; nothing is padded to it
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
  # A token stands for 1,568 pixels of video.
  video_max_pixels: 175616000  # 112,000 tokens, 7/8 of seq_length; the rest is for text
  video_max_frame_pixels: 602112  # 768 tokens a pair of frames, so that short clips stay short
