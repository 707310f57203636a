defaults:
  - conv: cudnn
  - embedding: safe
  - _self_

_target_: rlbuffers.agents.Impala
_partial_: true
_convert_: all
width: 2
spectral_norm: true
pool_size: 6
hidden: ${oc.select:agent_defaults.hidden,[256]}
embedding_size: 32
id_grids: false
normalize: false
precision: bfloat16
