# @package _global_
# The defaults of config.yaml and its groups are this experiment's settings. Keeping them there lets
# a command choose another agent without inheriting DQN's keys.
env:
  id: CartPole-v1
