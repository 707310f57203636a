# @package _global_
# FlashSAC as its paper runs it on GPU simulators, but for fewer steps.
defaults:
  - override /env: playground
  - override /agent: flashsac

total_steps: 10_240_000 # 10,000 vector steps; the paper: 50M
learning_starts: 100_352
batch_size: 2048
replay_ratio: 0.001953125 # 2 updates for the 1,024 steps of a vector step
compile: gpu
log_every: 102_400
matmul_precision: high # the paper: float16
env:
  num_envs: 1024
agent:
  decay_updates: 100_000
buffer:
  capacity: 10_240_000
  storage: device
  gamma: 0.97
eval:
  every: 1_024_000
  episodes: 64
  final_episodes: 64
  num_envs: 64
