# No layers: each Box is flattened, and ids are embedded. For an agent with layers of its own.
defaults:
  - mlp
  - _self_

hidden: []
