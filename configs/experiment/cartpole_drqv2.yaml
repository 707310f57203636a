# @package _global_
# The paper's settings for easy tasks, whose noise falls sooner.
defaults:
  - cheetah_drqv2
  - _self_

total_steps: 125_000 # the paper: 550,000
env:
  id: dm_control/cartpole-swingup-v0
agent:
  noise_steps: 100_000
eval:
  every: 25_000
