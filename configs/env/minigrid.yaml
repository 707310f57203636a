defaults:
  - gymnasium
  - _self_

id: MiniGrid-Empty-Random-6x6-v0
wrappers:
  - _target_: gymnasium.wrappers.FilterObservation # drops the mission text
    filter_keys: [image, direction]
