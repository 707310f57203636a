# Machado et al. 2018, "Revisiting the Arcade Learning Environment", in the form of Dopamine (Castro
# et al. 2018): sticky actions, no no-ops, no use of lives, and games of at most 108,000 frames.
defaults:
  - atari
  - _self_

life_loss: false
kwargs:
  repeat_action_probability: 0.25
  noop_max: 0
  use_fire_reset: false
  max_num_frames_per_episode: 108_000
