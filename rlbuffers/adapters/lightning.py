"""The plugin for `lightning`."""

from lightning.pytorch import Callback

from rlbuffers.adapters import _lightning


class CheckIndices(_lightning.CheckIndices, Callback):
    """Raises a bad index that a GPU has recorded, before the trainer logs, saves or ends."""
