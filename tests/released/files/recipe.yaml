version: 1
mixed_precision: fp32
model:
  freeze_vision_projection: false
train:
  global_batch_size: 4
optimizer:
  weight_decay: 1e-1
dataset:
  num_workers: 1
rng:
  seed: 7
dhp:
  enabled: true
  solver: default
vlm:
  video_max_frames: 4
