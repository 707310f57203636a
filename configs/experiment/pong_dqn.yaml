# @package _global_
defaults:
  - override /env: atari
  - override /network: nature_cnn

total_steps: ${oc.select:env.total_steps,288_000}
learning_starts: 4_000
batch_size: 256
replay_ratio: 0.125
log_every: 4_000
overlap_add: true
agent:
  learning_rate: 3.0e-4
  adam_eps: 1.0e-6
  target_period: 200
  epsilon_end: 0.01
  epsilon_steps: 40_000
network:
  contrast_init: true
buffer:
  capacity: 131_072
  n_step: 8
  compress: true
eval:
  every: 288_000
