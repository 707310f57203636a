"""The trainer behind `python train.py`: Lightning, Hydra and TensorBoard around an agent."""

import gc
import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rlbuffers.training.lightning.fit import train
    from rlbuffers.training.policy import load_policy

__all__ = ["load_policy", "train"]
_MODULES = {"load_policy": "policy", "train": "lightning.fit"}


def __getattr__(name: str) -> Any:
    """Imports on first use, so that an actor's process and a plain `Run` do without Lightning."""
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
