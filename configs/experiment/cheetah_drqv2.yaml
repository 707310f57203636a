# @package _global_
# DrQ-v2 with its paper's settings for tasks of medium difficulty. Each setting that departs from
# the paper has the paper's beside it, and docs/agents.md has them as one line of overrides.
defaults:
  - override /env: dmc_pixels # 8 environments; the paper: 1
  - override /agent: drqv2 # its network is in bfloat16; the paper: float32

total_steps: 250_000 # of 2 frames each; the paper: 1,550,000
learning_starts: 2_000
overlap_add: true # the paper: false
matmul_precision: high # the paper: highest
log_every: 4_000
env:
  id: dm_control/cheetah-run-v0
  kwargs:
    shadow_size: 512 # the paper: the task's own
buffer:
  capacity: 500_000 # the paper: 1,000,000
  storage: gpu # from the host, a batch's frames would take a fifth of the update
  compress: ${oc.select:env.compressible,false}
eval:
  every: 50_000
