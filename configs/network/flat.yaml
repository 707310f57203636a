# No layers: each Box is flattened, and ids are embedded. For an agent with layers of its own.
defaults:
  - mlp
  - _self_

hidden: []
normalize: ${oc.select:env.explodes,false} # it clips what would spoil a batch norm for good
