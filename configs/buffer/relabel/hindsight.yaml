# "env" stands for the task's own compute_reward and compute_terminated.
_target_: rlbuffers.Hindsight
reward_fn:
  _target_: hydra.utils.get_object
  path: env
terminated_fn: env
strategy: future
ratio: 0.8
