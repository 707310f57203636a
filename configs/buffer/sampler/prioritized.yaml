_target_: rlbuffers.Prioritized
alpha: 0.6
beta: 0.4
eps: 1.0e-6
