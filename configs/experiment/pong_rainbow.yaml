# @package _global_
defaults:
  - pong_dqn
  - override /buffer/sampler: prioritized
  - _self_

agent:
  atoms: 51
  noisy: true
  epsilon_steps: 50_000
buffer:
  sampler:
    alpha: 0.5
