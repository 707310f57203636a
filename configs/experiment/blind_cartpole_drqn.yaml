# @package _global_
# The baseline is the same command with agent=dqn.
defaults:
  - override /agent: drqn

total_steps: 100_000
batch_size: 32
env:
  id: rlbuffers.training.tasks:BlindCartPole-v0
network:
  hidden: [64]
