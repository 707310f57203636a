"""The trainer behind `python train.py`: Lightning, Hydra and TensorBoard around an agent."""

from rlbuffers.training.policy import load_policy
from rlbuffers.training.run import train

__all__ = ["load_policy", "train"]
