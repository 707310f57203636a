# @package _global_
# BTR for minutes of training. Each setting that departs from the paper has the paper's beside it,
# and docs/agents.md has them as one line of overrides.
defaults:
  - override /env: atari_sticky
  - override /agent: btr
  - override /network: impala # in bfloat16; the paper: float32

total_steps: ${oc.select:env.total_steps,3_000_000} # the paper: 50M
learning_starts: 40_000 # the paper: 200,000
random_steps: ${learning_starts} # the paper: 0
# Twice as many updates of half the size cost a GPU little more, and learn more from a step.
batch_size: 128 # the paper: 256
replay_ratio: 0.03125 # the paper: 0.015625
compile: gpu
overlap_add: true
log_every: 32_000
env:
  id: ALE/Breakout-v5
  num_envs: 64
agent:
  learning_rate: 2.5e-4 # the paper: 1e-4
  noise_scale: 0.1 # the paper: 0.5
  target_period: 200 # the paper: 500
  epsilon_decay: linear # the paper: exponential
  epsilon_steps: 300_000 # the paper: 2M
agent_defaults:
  beta: 0.2 # for buffer.sampler.beta; the paper: 0
buffer:
  capacity: 1_048_576
  n_step: 5 # the paper: 3
  compress: ${oc.select:env.compressible,false}
eval:
  every: null
  episodes: 32
  final_episodes: 32 # the paper: 100
  num_envs: 32
  epsilon: 0.01
