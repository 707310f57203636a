# @package _global_
# The baseline is the same command with buffer/relabel=none.
defaults:
  - override /agent: sac
  - override /buffer/relabel: hindsight

total_steps: 600_000
learning_starts: 8_000
batch_size: 1024
replay_ratio: 0.125 # 2 updates for a vector step
log_every: 10_000
env:
  id: FetchPush-v4
  num_envs: 16
  vectorization: async
network:
  hidden: [256, 256, 256]
  normalize: true
agent:
  learning_rate: 1.0e-3
  tau: 0.02
  initial_temperature: 0.1
buffer:
  capacity: 1_000_000
  gamma: 0.95
eval:
  every: 50_000
  episodes: 20
  final_episodes: 100
