defaults:
  - /agent_defaults@_global_.agent_defaults: drqv2
  - _self_
  - override /network@_global_.network: drq

_target_: rlbuffers.agents.DrQV2
projection_size: 50
hidden: [1024, 1024]
learning_rate: 1.0e-4
tau: 0.01
shift: 4
noise_start: 1.0
noise_end: 0.1
noise_steps: 500_000
noise_limit: 0.3
