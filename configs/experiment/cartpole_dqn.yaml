# @package _global_
# Most of this experiment's settings are the defaults of config.yaml and its groups. Keeping them
# there lets a command choose another agent or environment without this file overriding it.
buffer:
  # With a shorter horizon, the cart drifts off the track after 400 steps.
  gamma: ${oc.select:agent_defaults.gamma,0.997}
