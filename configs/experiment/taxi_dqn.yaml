# @package _global_
total_steps: 200_000
replay_ratio: 0.125
log_every: 4_000
env:
  id: Taxi-v4
  num_envs: 8
agent:
  learning_rate: 1.0e-3
  epsilon_end: 0.1
  epsilon_steps: 50_000
buffer:
  n_step: 1
  gamma: 0.95
eval:
  every: 20_000
