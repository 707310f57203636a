# @package _global_
defaults:
  - humanoid_flashsac
  - _self_

total_steps: 150_000 # the paper: 1M
env:
  id: HalfCheetah-v4
