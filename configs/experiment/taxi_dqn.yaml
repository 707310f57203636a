# @package _global_
total_steps: 160_000
batch_size: 256
replay_ratio: 0.125
log_every: 4_000
env:
  id: Taxi # v3 or v4, whichever this Gymnasium has
  num_envs: 8
network:
  hidden: []
  embedding_size: 64
agent:
  learning_rate: 5.0e-3
  epsilon_end: 0.1
  epsilon_steps: 100_000
buffer:
  capacity: 200_000
  n_step: 1
  gamma: 0.95
eval:
  every: 20_000
