# @package _global_
# The baseline is the same command with buffer/relabel=none.
defaults:
  - override /agent: sac
  - override /buffer/relabel: hindsight
  # Few episodes move the block, and priorities draw those more often.
  - override /buffer/sampler: prioritized

total_steps: 1_000_000
learning_starts: 48_000
batch_size: 512
replay_ratio: 0.0625 # an update for a vector step
log_every: 10_000
env:
  id: FetchPush-v4
  num_envs: 16
network:
  hidden: [256, 256, 256]
  normalize: true
agent:
  learning_rate: 1.0e-3
  tau: 0.05
  initial_temperature: 0.1
  # Hindsight rewards leaving the block where it is, so a less random arm learns to keep away.
  target_entropy: 2.0
buffer:
  capacity: 1_000_000
  gamma: 0.95
eval:
  every: 50_000
  episodes: 40
  final_episodes: 100
