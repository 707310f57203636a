# @package _global_
defaults:
  - atari_dqn
  - override /buffer/sampler: prioritized
  - _self_

total_steps: ${oc.select:env.total_steps,800_000}
eval:
  every: 200_000
agent:
  atoms: 51
  noisy: true
  epsilon_steps: 50_000
