# The DeepMind Control Suite from pixels, under the protocol of DrQ-v2 (Yarats et al. 2022,
# "Mastering Visual Continuous Control"), which has one environment where this has eight.
defaults:
  - dmc
  - _self_

num_envs: 8
vectorization: async
action_repeat: 2
frame_stack: 3
compressible: true
kwargs:
  cameras: auto # camera 0, or 2 for the quadruped
  size: 84
  shadow_size: null # the task's own
  state: false
