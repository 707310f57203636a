"""The plugin for `lightning`."""

from lightning.pytorch import Callback, LightningDataModule

from rlbuffers.adapters import _lightning


class CheckIndices(_lightning.CheckIndices, Callback):
    __doc__ = _lightning.CheckIndices.__doc__


class Collect(_lightning.Collect, Callback):
    __doc__ = _lightning.Collect.__doc__


class ReplayDataModule(_lightning.ReplayDataModule, LightningDataModule):
    __doc__ = _lightning.ReplayDataModule.__doc__
