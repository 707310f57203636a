"""Hydra config groups, found as pkg://rlbuffers.configs."""
