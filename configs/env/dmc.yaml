# The DeepMind Control Suite from states. Each action is taken once, as in FlashSAC's code.
defaults:
  - gymnasium
  - _self_

id: dm_control/cheetah-run-v0
action_repeat: 1
renderer: auto # states need none, but eval.video does
