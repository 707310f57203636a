"""Keeps a buffer in a file beside each Lightning checkpoint.

Inside the checkpoint, the buffer would be held in memory three times while it is written, and only
rank 0's would be saved.
"""

import glob
import os
import uuid
import warnings
from pathlib import Path
from typing import Any

from rlbuffers.replay.buffer import ReplayBuffer
from rlbuffers.replay.resuming import resume

STATE_KEY = "rlbuffers_files"


class BufferFiles:
    def __init__(self, buffer: ReplayBuffer) -> None:
        self._buffer = buffer

    def attach(self, strategy: Any) -> None:
        """No hook is told a checkpoint's path on every rank. These two methods are."""
        save, remove = type(strategy).save_checkpoint, type(strategy).remove_checkpoint

        def save_checkpoint(checkpoint: dict[str, Any], filepath: Any, **options: Any) -> None:
            states = [s for s in checkpoint.values() if isinstance(s, dict) and STATE_KEY in s]
            if not states or "optimizer_states" not in checkpoint:  # weights only
                save(strategy, checkpoint, filepath, **options)
                return
            if "://" in os.fspath(filepath):
                raise ValueError(f"The buffer cannot be saved beside {filepath}. Use a local path.")
            # Under a new name, so that the checkpoint that is being replaced keeps its own buffer.
            path = Path(filepath)
            stem = f"{path.name}.{strategy.broadcast(uuid.uuid4().hex[:8])}"
            self._buffer.save(own := path.with_name(f"{stem}.rank{strategy.global_rank}.rlbuffer"))
            strategy.barrier()
            states[0][STATE_KEY] = {"stem": stem, "ranks": strategy.world_size}
            save(strategy, checkpoint, filepath, **options)
            strategy.barrier()
            _remove_files(path, strategy.global_rank, but=own)

        def remove_checkpoint(filepath: Any) -> None:
            remove(strategy, filepath)
            _remove_files(Path(filepath), strategy.global_rank)

        strategy.save_checkpoint, strategy.remove_checkpoint = save_checkpoint, remove_checkpoint

    def restore(self, files: dict[str, Any], trainer: Any) -> None:
        names = (f"{files['stem']}.rank{rank}.rlbuffer" for rank in range(files["ranks"]))
        paths = [Path(trainer.ckpt_path).resolve().with_name(name) for name in names]
        try:
            kept = resume(self._buffer, paths, trainer.global_rank, trainer.world_size)
        except FileNotFoundError as error:
            raise FileNotFoundError(
                f"The checkpoint's buffer, {error.filename}, is missing. Copy it along with the "
                f"checkpoint, or pass save_buffer=False to start with an empty one."
            ) from None
        if kept:
            warnings.warn(kept, stacklevel=1)


def _remove_files(checkpoint: Path, rank: int, but: Path | None = None) -> None:
    pattern = f"{glob.escape(checkpoint.name)}.{'?' * 8}.rank{rank}.rlbuffer"
    for path in [*checkpoint.parent.glob(pattern), *checkpoint.parent.glob(f".{pattern}.partial")]:
        if path != but:
            path.unlink(missing_ok=True)
