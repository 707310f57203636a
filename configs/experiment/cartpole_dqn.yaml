# @package _global_
# This experiment's settings are the defaults of config.yaml and its groups. Keeping them there
# lets a command choose another agent or environment without this file overriding it.
{}
