defaults:
  - conv: cudnn
  - embedding: safe
  - _self_

_target_: rlbuffers.agents.DrQEncoder
_partial_: true
_convert_: all
convolutions: [[32, 3, 2], [32, 3, 1], [32, 3, 1], [32, 3, 1]]
hidden: ${oc.select:agent_defaults.hidden,[256]}
embedding_size: 32
normalize: false
precision: bfloat16
