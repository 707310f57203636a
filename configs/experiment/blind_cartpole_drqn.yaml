# @package _global_
# The baseline is the same command with agent=dqn.
defaults:
  - override /agent: drqn

total_steps: 80_000
replay_ratio: 0.125
env:
  id: rlbuffers.training.tasks:BlindCartPole-v0
network:
  hidden: [64]
agent:
  learning_rate: 3.0e-3
  target_period: 25
