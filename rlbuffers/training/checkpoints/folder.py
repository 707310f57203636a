"""The folder of a run's checkpoints.

Each is a folder that is written under a hidden name and renamed once all its parts are on disk,
so one that can be seen is whole. It is renamed before it is deleted, for the same reason.
"""

import json
import re
import shutil
import sys
from pathlib import Path
from typing import Any

import torch
import xxhash

from rlbuffers.files import sync
from rlbuffers.training.checkpoints.run_folder import run_of
from rlbuffers.training.errors import UsageError

FORMAT = 1
MODEL, MANIFEST = "agent.ckpt", "manifest.json"
_KEEP_BUFFERS = 2  # only so many of the newest checkpoints keep their buffer files


def buffer_file(folder: Path, rank: int) -> Path:
    return folder / f"buffer_{rank}.rlbuffer"


class CheckpointFolder:
    """Holds checkpoints of two kinds: "step", to resume from, and "best", without buffers."""

    def __init__(self, run: Path) -> None:
        self.path = run / "checkpoints"
        self.draft = self.path / ".writing"
        self._trash = self.path / ".deleting"

    def newest_first(self, kind: str) -> list[Path]:
        found = [p for p in self.path.glob(f"{kind}_*") if re.fullmatch(rf"{kind}_\d+", p.name)]
        return sorted(found, key=step_of, reverse=True)

    def is_used(self) -> bool:
        return bool(self.newest_first("step") or self.newest_first("best"))

    def begin(self) -> None:
        self.clear_leftovers()
        self.draft.mkdir(parents=True)

    def finish(self, kind: str, env_steps: int, metadata: dict[str, Any]) -> Path:
        """Commits the draft: adds its manifest, syncs it, and renames it.

        The buffer files need neither a sync nor a checksum here, since `buffer.save` does both.
        """
        manifest = {"format": FORMAT, "env_steps": env_steps, **metadata}
        manifest["checksum"] = _checksum(self.draft, manifest)
        (self.draft / MANIFEST).write_text(json.dumps(manifest, indent=2))
        for path in (self.draft / MODEL, self.draft / MANIFEST, self.draft):
            sync(path)
        final = self.path / f"{kind}_{env_steps:09d}"
        if _is_later(final):
            final.rename(final.with_name(f"later_{final.name}"))
        elif final.exists():
            self._remove(final)
        self.draft.rename(final)
        sync(self.path)
        return final

    def prune(self, keep: int) -> None:
        """Removes old checkpoints, but none of a later release, which this one cannot judge."""
        steps, bests = (
            [folder for folder in self.newest_first(kind) if not _is_later(folder)]
            for kind in ("step", "best")
        )
        for old in steps[keep:]:
            self._remove(old)
        for old in steps[_KEEP_BUFFERS:keep]:
            for file in old.glob("buffer_*"):
                file.unlink()
        best = self.best()
        for other in bests:
            if not best or other != best[1]:
                self._remove(other)

    def best(self) -> tuple[float, Path] | None:
        scored = []
        for folder in self.newest_first("best"):
            try:
                scored.append((read_manifest(folder)["eval_return"], folder))
            except ValueError:
                continue
        return max(scored, default=None)

    def set_aside(self, folder: Path) -> None:
        """Renames a damaged checkpoint, so that it can be inspected but is never resumed from."""
        aside = folder.with_name(f"damaged_{folder.name}")
        if aside.exists():
            self._remove(aside)
        folder.rename(aside)

    def clear_leftovers(self) -> None:
        for leftover in (self.draft, self._trash):
            shutil.rmtree(leftover, ignore_errors=True)

    def _remove(self, folder: Path) -> None:
        shutil.rmtree(self._trash, ignore_errors=True)
        shutil.rmtree(folder.rename(self._trash))


def step_of(folder: Path) -> int:
    return int(folder.name.rpartition("_")[2])


def read_manifest(folder: Path) -> dict[str, Any]:
    """Raises `ValueError` if it or the model is damaged, and `UsageError` if it is too new."""
    try:
        manifest = json.loads((folder / MANIFEST).read_text())
        later = manifest["format"] > FORMAT
        if not later and manifest.pop("checksum") != _checksum(folder, manifest):
            raise ValueError(f"the checksum of {MODEL} and {MANIFEST} does not match")
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise ValueError(f"{folder} is damaged: {error}.") from None
    if later:
        raise UsageError(
            f"{folder} has format {manifest['format']}, so rlbuffers needs an upgrade."
        )
    return manifest


def _is_later(folder: Path) -> bool:
    try:
        return json.loads((folder / MANIFEST).read_text())["format"] > FORMAT
    except (OSError, ValueError, KeyError, TypeError):
        return False


def read_model(folder: Path) -> dict[str, Any]:
    read_manifest(folder)
    return torch.load(folder / MODEL, map_location="cpu", weights_only=True)


def model_of(path: str | Path) -> dict[str, Any]:
    """Reads the model of a run's newest whole checkpoint, or of the checkpoint given."""
    run, given = run_of(path), Path(path).expanduser().resolve()
    folder = CheckpointFolder(run)
    if given == run:
        candidates = folder.newest_first("step") + folder.newest_first("best")
    else:
        best = folder.best() if given.name == "best" else None
        candidates = [best[1]] if best else [given] if given.is_dir() else []
    for candidate in candidates:
        try:
            return read_model(candidate)
        except UsageError:
            raise
        except ValueError as error:
            print(f"Passing over {candidate.name}: {error}", file=sys.stderr)
    raise UsageError(f"{path} has no whole checkpoint to load.")


def _checksum(folder: Path, manifest: dict[str, Any]) -> str:
    digest = xxhash.xxh3_64(json.dumps(manifest, sort_keys=True).encode())
    with open(folder / MODEL, "rb") as file:
        while chunk := file.read(1 << 20):
            digest.update(chunk)
    return digest.hexdigest()
