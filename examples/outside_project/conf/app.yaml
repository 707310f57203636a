hydra:
  searchpath:
    - pkg://rlbuffers.configs
  run:
    dir: .
  output_subdir: null

defaults:
  - buffer: default
  - network: mlp
  - override hydra/job_logging: none
  - _self_
