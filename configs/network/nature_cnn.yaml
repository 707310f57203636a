defaults:
  - mlp
  - _self_

convolutions: [[32, 8, 4], [64, 4, 2], [64, 3, 1]]
hidden: [512]
precision: bfloat16
