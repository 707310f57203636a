_target_: rlbuffers.Hindsight
reward_fn:
  _target_: hydra.utils.get_object
  path: rlbuffers.training.tasks.goal_reached
terminated_fn: ${.reward_fn}
strategy: future
ratio: 0.8
