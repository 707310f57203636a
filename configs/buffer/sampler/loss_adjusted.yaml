_target_: rlbuffers.LossAdjusted
alpha: 0.4
# With clipped rewards few errors reach 1, so a minimum of 1 would give them all one priority.
min_priority: ${rlbuffers.if:${oc.select:env.clip_rewards,false},0.01,1.0}
