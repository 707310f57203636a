# @package _global_
defaults:
  - override /env: minigrid
  - override /network: grid

total_steps: 20_000
agent:
  epsilon_steps: 8_000
buffer:
  n_step: 3
  gamma: 0.9
