# @package _global_
# Most of this experiment's settings are the defaults of config.yaml and its groups. Keeping them
# there lets a command choose another agent or environment without this file overriding it.
buffer:
  gamma: 0.997 # with a shorter horizon, the cart drifts off the track after 400 steps
