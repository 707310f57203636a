defaults:
  - /agent_defaults@_global_.agent_defaults: actor_critic
  - _self_

_target_: rlbuffers.agents.TD3
learning_rate: 3.0e-4
tau: 0.005
policy_delay: 2
exploration_noise: 0.1
target_noise: 0.2
target_noise_limit: 0.5
bc_weight: 0.0
