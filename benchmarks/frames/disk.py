"""`storage="disk"` against TorchRL's memory-mapped storage, in files under the current folder."""

import ctypes
import mmap
import os
import shutil
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.harness import peers
from benchmarks.harness.peers import Mode
from benchmarks.harness.timing import Figure
from benchmarks.harness.workloads import EPISODE, Workload
from benchmarks.sampling import CPU, Ours
from rlbuffers import Field
from rlbuffers.memory.free import readable

_BATCH = 256
_TURNS = 12


def against_torchrl(rows: int | None) -> Iterator[dict[str, Any]]:
    load = _camera(rows or 40_000)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        modes = {"TorchRL": peers.torchrl_memmap(load, load.rows, folder)}
        modes["ours"] = _ours(load, folder)
        times: dict[str, list[float]] = {name: [] for name in modes}
        for name, mode in list(modes.items()) * _TURNS:
            _uncache(Path(folder).resolve())
            before = _bytes_read()
            times[name].append(_checked_time(load, name, mode))
            if _bytes_read() - before < _BATCH * load.obs[0].nbytes:
                raise AssertionError(f"{name} did not read from a disk. Is this folder memory?")
    figures = {name: Figure.of(values) for name, values in times.items()}
    yield {
        "kind": "disk",
        "name": load.name,
        "rows": load.rows,
        "batch": _BATCH,
        "figures": figures,
    }


def beyond_memory() -> Iterator[dict[str, Any]]:
    """Fills a buffer of 1.25 times the machine's memory, and draws from it."""
    nbytes = int(1.25 * os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE)
    if nbytes > 0.9 * shutil.disk_usage(".").free:
        raise MemoryError(f"The part disk-large needs {readable(nbytes)} on this folder's disk.")
    load = _camera(nbytes // (128 * 128 * 3 * EPISODE) * EPISODE)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        start = time.perf_counter()
        ours = _ours(load, folder)
        filling = {"GB": round(nbytes / 1e9), "seconds to fill": round(time.perf_counter() - start)}
        figures = {"ours": Figure.of(_checked_time(load, "ours", ours) for _ in range(100))}
    about = {"name": "Camera, beyond memory", "rows": load.rows, "batch": _BATCH}
    yield {"kind": "disk", **about, **filling, "figures": figures}


def _camera(rows: int) -> Workload:
    return Workload("Camera", Field((128, 128, 3), "uint8"), Field((6,), "float32"), rows, [_BATCH])


def _ours(load: Workload, folder: str) -> Mode:
    return Ours(load.filled(load.rows, device=CPU, storage="disk", directory=folder), None)


def _checked_time(load: Workload, name: str, mode: Mode) -> float:
    start = time.perf_counter()
    batch = mode(_BATCH, CPU)
    microseconds = 1e6 * (time.perf_counter() - start)
    load.verify(name, _BATCH, CPU, *batch)
    return microseconds


def _uncache(folder: Path) -> None:
    """Drops the pages of every mapped file in the folder. A page that is mapped would stay."""
    madvise = ctypes.CDLL(None).madvise
    madvise.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
    for line in Path("/proc/self/maps").read_text().splitlines():
        if str(folder) in line:
            start, end = (int(address, 16) for address in line.split()[0].split("-"))
            madvise(start, end - start, mmap.MADV_DONTNEED)
    links = [link for link in Path("/proc/self/fd").iterdir() if link.is_symlink()]
    unnamed = [link for link in links if os.readlink(link).startswith(str(folder))]
    for path in [*unnamed, *filter(Path.is_file, folder.rglob("*"))]:
        with open(path, "rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def _bytes_read() -> int:
    lines = Path("/proc/self/io").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if line.startswith("read_bytes"))
