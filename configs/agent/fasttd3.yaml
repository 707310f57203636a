# TD3 for thousands of environments, after Seo et al. 2025, "FastTD3". v_min and v_max must span
# the discounted returns: these suit rewards from 0 to 1.
defaults:
  - td3
  - _self_

_target_: rlbuffers.agents.FastTD3
atoms: 101
v_min: -10.0
v_max: 110.0
clipped_double_q: false
critic_hidden: [768, 384, 192]
actor_keys: null
weight_decay: 0.1
tau: 0.1
exploration_noise_max: 0.4
target_noise: 0.1
