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
# null leaves the choice to the trainer, which knows whether the environments give tensors.
writer: null
finite: null
on_bad_step: null
missing_final: null
frame_stack: ${oc.select:env.frame_stack,1}
