# @package _global_
# Tuned for Pong alone. On Breakout, these settings did worse than those of atari_dqn.
defaults:
  - atari_dqn

total_steps: ${oc.select:env.total_steps,432_000}
learning_starts: 4_000
overlap_add: true
agent:
  decay_steps: ${total_steps}
  adam_eps: 1.0e-6
  target_period: 200
  epsilon_steps: 40_000
network:
  contrast_init: true
buffer:
  n_step: 8
eval:
  every: 432_000
