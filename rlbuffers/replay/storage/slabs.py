"""More memory for compressed frames, from each place that a storage keeps them in."""

from collections.abc import Callable

import torch
from torch import Tensor

from rlbuffers.memory.free import free_bytes, readable
from rlbuffers.memory.pinning import PinningError, host_bytes, pinned_bytes

_CPU = torch.device("cpu")

# The system kills a process that takes the last of its memory, and saving needs some on a GPU too.
_SPARE_BYTES = 128 << 20


def host_slab(nbytes: int) -> Tensor:
    return _slab(nbytes, _CPU, lambda: host_bytes(nbytes))


def pinned_slab(nbytes: int, device: torch.device) -> Tensor:
    if device == _CPU:  # under Triton's interpreter
        return host_slab(nbytes)
    return _slab(nbytes, _CPU, lambda: pinned_bytes(nbytes, device))


def device_slab(nbytes: int, device: torch.device) -> Tensor:
    return _slab(nbytes, device, lambda: torch.empty(nbytes, dtype=torch.uint8, device=device))


def _slab(nbytes: int, place: torch.device, allocate: Callable[[], Tensor]) -> Tensor:
    if (free := free_bytes(place)) is not None and nbytes + _SPARE_BYTES > free:
        cause = f"only {readable(free)} is free"
    else:
        try:
            return allocate()
        except (OSError, PinningError, torch.OutOfMemoryError) as error:
            cause = f"the request failed ({error})"
    where = "host memory" if place == _CPU else f"memory on {place}"
    raise MemoryError(
        f"The buffer's compressed frames need {readable(nbytes)} more of {where}, but {cause}. "
        f"Lower the capacity, or keep the rows on a disk."
    )
