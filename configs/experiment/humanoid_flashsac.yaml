# @package _global_
# FlashSAC as its paper runs it on Gymnasium's MuJoCo tasks, but with the changes marked below.
defaults:
  - override /agent: flashsac

total_steps: 300_000 # the paper: 1M
learning_starts: 10_000
log_every: 2_000
matmul_precision: high
env:
  id: Humanoid-v4
  num_envs: 4 # which share the cost of acting; the paper: 1
buffer:
  capacity: 1_000_000
eval:
  every: 50_000
