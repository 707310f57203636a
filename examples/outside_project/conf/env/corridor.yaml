defaults:
  - gymnasium
  - _self_

id: corridor:Corridor-v0
