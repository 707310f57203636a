"""The trainer behind `python train.py`: Lightning, Hydra and TensorBoard around an agent."""

import gc

# Lightning's imports make a great many objects and no garbage, so collecting only slows them.
_gc_was_enabled = gc.isenabled()
gc.disable()
try:
    from rlbuffers.training.policy import load_policy
    from rlbuffers.training.run import train
finally:
    if _gc_was_enabled:
        gc.enable()

__all__ = ["load_policy", "train"]
