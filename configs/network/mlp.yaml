defaults:
  - conv: cudnn
  - embedding: safe
  - _self_

_target_: rlbuffers.agents.Encoder
_partial_: true
_convert_: all
hidden: [128, 128]
convolutions: []
contrast_init: false
embedding_size: 32
id_grids: false
normalize: false
precision: float32
