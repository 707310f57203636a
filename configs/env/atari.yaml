# ALE's own vector environment: 84x84 grey frames, 4 frames a step, up to 30 no-ops at a reset.
defaults:
  - gymnasium
  - _self_

id: ALE/Pong-v5
num_envs: 32
vectorization: native
frame_stack: 4
clip_rewards: true
compressible: true
kwargs:
  repeat_action_probability: 0.0
  num_threads: ${env.num_envs} # more than cores, so that none idles at the end of a step
  stack_num: ${env.frame_stack}
  autoreset_mode: SameStep
  reward_clipping: false # the trainer clips what it learns from, and charts the game's score
