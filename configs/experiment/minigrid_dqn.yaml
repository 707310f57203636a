# @package _global_
defaults:
  - override /env: minigrid
  - override /network: grid

total_steps: 40_000
batch_size: 64
agent:
  epsilon_steps: 15_000
buffer:
  gamma: 0.9
