"""What a full Atari buffer takes, and what saving and loading it cost: python -m benchmarks.memory

Saving is set against a plain synced write of as many bytes, and loading against a plain read of
them into new memory. Both reads start with the file dropped from the page cache.
"""

import argparse
import os
import statistics
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.harness.timing import machine, memory_bytes, print_table
from benchmarks.harness.workloads import workload
from rlbuffers import ReplayBuffer


def cost(call: Callable[[], Any]) -> tuple[float, int]:
    """Seconds, and by how much resident memory rose at its peak."""
    Path("/proc/self/clear_refs").write_text("5")  # resets the peak
    before, start = memory_bytes(), time.perf_counter()
    kept = call()
    seconds, peak = time.perf_counter() - start, memory_bytes("VmHWM") - before
    del kept
    return seconds, peak


def plain_write(path: Path, nbytes: int) -> None:
    chunk = np.random.default_rng(0).bytes(16 << 20)
    with open(path, "wb") as file:
        for start in range(0, nbytes, len(chunk)):
            file.write(chunk[: nbytes - start])
        file.flush()
        os.fsync(file.fileno())


def uncache(path: Path) -> None:
    with open(path, "rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def saving(buffer: ReplayBuffer, folder: Path, repeats: int) -> list[dict[str, str]]:
    path = folder / "buffer"
    runs: dict[str, list[tuple[float, int]]] = {"save": [], "write": [], "load": [], "read": []}
    readers: dict[str, Callable[[], Any]] = {
        "load": lambda: ReplayBuffer.load(path, buffer.device, buffer.storage),
        "read": lambda: np.fromfile(path, np.uint8),
    }
    for _ in range(repeats):
        runs["save"].append(cost(lambda: buffer.save(path)))
        nbytes = path.stat().st_size
        # Memory that was freed a moment ago is quicker to take, so each goes first equally often.
        for name in ("load", "read", "read", "load"):
            uncache(path)
            runs[name].append(cost(readers[name]))
        path.unlink()
        runs["write"].append(cost(lambda nbytes=nbytes: plain_write(path, nbytes)))
        path.unlink()
    seconds = {name: statistics.median(s for s, _ in times) for name, times in runs.items()}

    def summary(name: str) -> str:
        return f"{seconds[name]:.1f} ({min(runs[name])[0]:.1f} to {max(runs[name])[0]:.1f})"

    return [
        {
            "": ours,
            "seconds": summary(ours),
            "plain": summary(plain),
            "ratio": f"{seconds[ours] / seconds[plain]:.2f}",
            "MB beyond the buffer": f"{(max(peak for _, peak in runs[ours]) - held) / 1e6:.0f}",
        }
        for ours, plain, held in (("save", "write", 0), ("load", "read", buffer.nbytes))
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=1_000_000)
    parser.add_argument("--repeats", type=int, default=3, help="of saving and loading; 0 for none")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    arguments = parser.parse_args()
    print(machine())
    atari = workload("atari")
    atari.filled(2000).sample(1)  # loads the compilers and CUDA, which any size would need
    before = memory_bytes()
    buffer = atari.filled(arguments.rows)
    batch = buffer.sample(8)
    atari.verify("ours", 8, buffer.device, batch.obs, batch.action, batch.reward, batch.next_obs)
    rise = memory_bytes() - before
    print(f"{arguments.rows:,} rows of {buffer.storage} storage: {rise / 1e9:.3f} GB more resident")
    if arguments.repeats:
        with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
            print_table("Saving and loading", saving(buffer, Path(folder), arguments.repeats))


if __name__ == "__main__":
    main()
