# For images whose cells are ids, as MiniGrid's are.
defaults:
  - mlp
  - _self_

id_grids: true
embedding_size: 4
convolutions: [[16, 2, 1], [16, 2, 1]]
hidden: [128]
