# @package _global_
# The baseline is the same command with buffer/relabel=none.
defaults:
  - override /buffer/relabel: hindsight

total_steps: 50_000
batch_size: 128
env:
  id: rlbuffers.training.tasks:BitFlip-v0
  num_envs: 8
  kwargs:
    bits: 15
network:
  hidden: [256]
agent:
  epsilon_end: 0.1
buffer:
  n_step: 1
  gamma: 0.9
