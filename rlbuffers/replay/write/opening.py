"""Chooses a buffer's writer from its argument `writer`, and the storage that suits it."""

from typing import TYPE_CHECKING, Any

from rlbuffers.replay.settings import Settings
from rlbuffers.replay.store.codec import Codec
from rlbuffers.replay.store.storage import Storage
from rlbuffers.replay.write.host import DeferringWriter, HostWriter

if TYPE_CHECKING:
    from rlbuffers.replay.write.device.writer import DeviceWriter


def storage_for(writer: Any, storage: Any, codec: Codec) -> Any:
    """The name of the storage to open, if the user has asked for `storage`."""
    if writer not in ("host", "device"):
        raise ValueError(f'writer must be "host" or "device", not {writer!r}.')
    if writer == "host":
        return storage
    for leaf in codec.format.encoded:
        raise ValueError(
            f"{leaf.name} has compress=True, and codecs encode on the host. Use "
            f'writer="host", or leave compress out.'
        )
    if codec.spec.device.type != "cuda":  # a program for a GPU simulator also runs without a GPU
        return "host" if storage in ("pinned", "device") else storage
    if storage in ("host", "disk"):
        raise ValueError(
            f'writer="device" writes to "device" or "pinned" storage, not "{storage}".'
        )
    return storage


def open_writer(writer: str, settings: Settings, storage: Storage) -> "HostWriter | DeviceWriter":
    if writer == "host":
        return HostWriter(settings, storage)
    if not storage.engine.capturable:
        return DeferringWriter(settings, storage)
    from rlbuffers.replay.write.device.writer import DeviceWriter  # loads Triton

    return DeviceWriter(settings, storage)
