defaults:
  - /agent_defaults@_global_.agent_defaults: flashsac
  - _self_
  - override /network@_global_.network: flat

_target_: rlbuffers.agents.FlashSAC
actor_width: 128
critic_width: 256
blocks: 2
atoms: 101
v_max: 5.0
learning_rate: 3.0e-4
final_learning_rate: null
decay_updates: 1_000_000
tau: 0.01
policy_delay: 2
initial_temperature: 0.01
target_std: 0.15
max_noise_steps: 16
actor_keys: null
