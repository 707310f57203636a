# @package _global_
# TD3+BC (Fujimoto and Gu 2021). Give it its data: prefill=FILE. Unlike the paper's, its standardised
# observations are clipped to ±10, and its critics have a Huber loss.
defaults:
  - override /agent: td3

offline: true
total_steps: 1_000_000
log_every: 5_000
matmul_precision: high
env:
  id: HalfCheetah-v5
network:
  hidden: [256, 256]
  normalize: true
agent:
  bc_weight: 0.4
buffer:
  capacity: 2_100_000 # room for two million steps
eval:
  every: 50_000
