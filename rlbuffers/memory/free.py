"""How much memory is free, so that too large a request fails now and not hours into a run."""

import mmap
import re
import warnings
from collections.abc import Iterator
from decimal import Decimal
from pathlib import Path

import torch

# The files of a control group, in version 2 and version 1: its limit, its use, and the prefix
# of the counts of file pages, which are in that use but are given up on demand.
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", "")
_V1 = ("sys/fs/cgroup/memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_")


def require_free(
    nbytes: int, device: torch.device, what: str, remedy: str, promised: int = 0
) -> None:
    """Raises `MemoryError`, with both sizes, if `device` has less than `nbytes` free.

    It warns if they fit only because other buffers have not yet used what they were `promised`.
    """
    free = free_bytes(device)
    if free is not None and nbytes > free:
        where = f"memory on {device}" if device.type == "cuda" else "host memory"
        raise MemoryError(
            f"{what} needs {readable(nbytes)} of {where}, but {readable(free)} is free. {remedy}"
        )
    if free is not None and nbytes + promised > free:
        warnings.warn(
            f"{what} needs {readable(nbytes)}, and other buffers have yet to fill "
            f"{readable(promised)}. That is {readable(nbytes + promised)}, and {readable(free)} is "
            f"free, so the process may be killed as they fill. {remedy}",
            RuntimeWarning,
            stacklevel=5,
        )


def free_bytes(device: torch.device) -> int | None:
    if device.type != "cuda":
        return free_host_bytes()
    cached = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + cached


def free_host_bytes(root: Path = Path("/")) -> int | None:
    """The least that the machine, its containers and `ulimit -v` have left. None where unknown."""
    available = _counts(root / "proc/meminfo").get("MemAvailable:")
    machine = [] if available is None else [available * 1024]
    return min([*machine, *_left_in_containers(root), *_left_to_map(root)], default=None)


def readable(nbytes: int) -> str:
    return f"{Decimal(nbytes) / 10**9:,.2f} GB" if nbytes >= 1e9 else f"{nbytes / 1e6:.1f} MB"


def _left_to_map(root: Path) -> Iterator[int]:
    if limit := re.search(r"^Max address space +(\d+)", _read(root / "proc/self/limits"), re.M):
        mapped = int(_read(root / "proc/self/statm").split()[0]) * mmap.PAGESIZE
        yield max(int(limit[1]) - mapped, 0)


def _left_in_containers(root: Path) -> Iterator[int]:
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, group = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, limit_file, use_file, prefix = _V1 if controllers else _V2
        own = Path(group.lstrip("/"))
        for folder in (root / mount / part for part in (own, *own.parents)):
            limit, use = _read(folder / limit_file), _read(folder / use_file)
            if limit.isdigit() and use.isdigit():
                counts = _counts(folder / "memory.stat")
                cache = sum(counts.get(f"{prefix}{age}_file", 0) for age in ("active", "inactive"))
                yield max(int(limit) - int(use) + cache, 0)


def _counts(path: Path) -> dict[str, int]:
    return {line.split()[0]: int(line.split()[1]) for line in _read(path).splitlines()}


def _read(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""
