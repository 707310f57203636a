defaults:
  - tensors
  - _self_

id: Playground/CheetahRun
