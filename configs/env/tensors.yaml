# A vector environment of your own that gives torch tensors. Register it with a vector_entry_point.
defaults:
  - gymnasium
  - _self_

id: ???
num_envs: 1024
vectorization: native
explodes: true # a simulated robot may, with huge observations
