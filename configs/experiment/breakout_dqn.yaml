# @package _global_
defaults:
  - atari_dqn

total_steps: ${oc.select:env.total_steps,1_000_000}
log_every: 8_000
env:
  id: ALE/Breakout-v5
buffer:
  capacity: 1_000_000
eval:
  every: 500_000
  max_episode_steps: 5_000 # a greedy policy may never serve the next ball
