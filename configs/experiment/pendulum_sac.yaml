# @package _global_
defaults:
  - override /agent: sac

total_steps: 15_000
batch_size: 128
replay_ratio: 1.0
env:
  id: Pendulum-v1
  num_envs: 1
agent:
  learning_rate: 1.0e-3
buffer:
  n_step: 1
eval:
  every: 2_500
