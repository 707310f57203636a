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
  # A greedy policy may never serve the next ball. But a protocol's limit on frames ends its games:
  # as a limit on steps, that number cuts none.
  max_episode_steps: ${oc.select:env.kwargs.max_num_frames_per_episode,5_000}
