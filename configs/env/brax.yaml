defaults:
  - tensors
  - _self_

id: Brax/ant
kwargs:
  backend: spring
