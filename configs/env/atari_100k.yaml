# Kaiser et al. 2020, "Model-Based Reinforcement Learning for Atari", with the settings of van Hasselt
# et al. 2019, "When to use parametric models in reinforcement learning?": 100,000 steps of one game,
# up to 30 no-ops, no sticky actions, and a lost life ends the bootstrap.
defaults:
  - atari
  - _self_

total_steps: 100_000
num_envs: 1
life_loss: true
kwargs:
  repeat_action_probability: 0.0
  noop_max: 30
  use_fire_reset: false
  max_num_frames_per_episode: 108_000
