_target_: rlbuffers.LossAdjusted
alpha: 0.4
