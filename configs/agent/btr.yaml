defaults:
  - /agent_defaults@_global_.agent_defaults: btr
  - _self_
  - override /buffer/sampler@_global_.buffer.sampler: prioritized

_target_: rlbuffers.agents.BTR
fractions: 8
cosines: 64
stream_width: 512
noise_scale: 0.5
temperature: 0.03
munchausen_scale: 0.9
munchausen_clip: -1.0
learning_rate: 1.0e-4
decay_steps: null
adam_eps: 1.953125e-5
max_grad_norm: 10.0
target_period: 500
epsilon_start: 1.0
epsilon_end: 0.01
epsilon_steps: 2_000_000
epsilon_decay: exponential
epsilon_until: 25_000_000
