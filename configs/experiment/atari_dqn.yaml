# @package _global_
defaults:
  - override /env: atari
  - override /network: nature_cnn

total_steps: ${oc.select:env.total_steps,384_000}
learning_starts: 10_000
batch_size: 256
replay_ratio: 0.125
log_every: 4_000
agent:
  learning_rate: 3.0e-4
  decay_steps: null
  adam_eps: 1.875e-5
  target_period: 500
  epsilon_end: 0.01
  epsilon_steps: 100_000
buffer:
  capacity: 131_072
  n_step: 3
  compress: ${oc.select:env.compressible,false}
eval:
  every: 384_000
