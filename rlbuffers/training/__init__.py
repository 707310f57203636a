"""The trainer behind `python train.py`: Lightning, Hydra and TensorBoard around an agent."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlbuffers.training.policy import load_policy
    from rlbuffers.training.run import train

__all__ = ["load_policy", "train"]
_MODULES = {"load_policy": "policy", "train": "run"}


def __getattr__(name: str) -> Any:
    """Both load Lightning, which an actor's process does without."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    # Lightning's imports make a great many objects and no garbage, so collecting only slows them.
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
    finally:
        if was_enabled:
            gc.enable()
