_target_: rlbuffers.Prioritized
alpha: ${oc.select:agent_defaults.alpha,0.6}
beta: ${oc.select:agent_defaults.beta,0.4}
eps: 1.0e-6
