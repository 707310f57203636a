defaults:
  - _self_
  - sampler: uniform
  - relabel: none

_target_: rlbuffers.ReplayBuffer.for_env
_convert_: all
capacity: 100_000
n_step: ${oc.select:agent_defaults.n_step,5}
gamma: ${oc.select:agent_defaults.gamma,0.99}
storage: auto
directory: null
store: null
compress: false
frame_stack: ${oc.select:env.frame_stack,1}
