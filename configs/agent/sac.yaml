defaults:
  - /agent_defaults@_global_.agent_defaults: actor_critic
  - _self_

_target_: rlbuffers.agents.SAC
learning_rate: 3.0e-4
tau: 0.005
initial_temperature: 1.0
target_entropy: null
num_critics: 2
min_over: null
critic_layer_norm: false
entropy_in_target: true
