# @package _global_
defaults:
  - override /env: brax
  - override /agent: fasttd3

total_steps: 29_491_200 # 7,200 vector steps
learning_starts: 40_960
batch_size: 8192
replay_ratio: 0.00048828125 # 2 updates for the 4,096 steps of a vector step
log_every: 409_600
matmul_precision: high
env:
  num_envs: 4096
network:
  hidden: [512, 256, 128]
  normalize: true
  precision: bfloat16
agent:
  v_min: -100.0
  v_max: 1100.0
buffer:
  capacity: 4_194_304
  storage: device
  n_step: 3
eval:
  every: 4_915_200
  episodes: 64
  final_episodes: 64
  num_envs: 64
