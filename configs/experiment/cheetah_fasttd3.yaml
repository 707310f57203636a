# @package _global_
defaults:
  - ant_fasttd3
  - override /env: playground
  - _self_

total_steps: 5_120_000 # 5,000 vector steps
learning_starts: 10_240
batch_size: 4096
replay_ratio: 0.0078125 # 8 updates for the 1,024 steps of a vector step
log_every: 102_400
env:
  num_envs: 1024
agent:
  v_min: -10.0
  v_max: 110.0
eval:
  every: 1_024_000
