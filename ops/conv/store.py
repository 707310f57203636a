"""What tuning found, kept on disk. An entry is a hint: any may be lost or damaged at any time."""

import contextlib
import hashlib
import json
import os
import tempfile
from pathlib import Path

_FORMAT = 1
_MOST_ENTRIES = 4096


def load(key: str) -> str | None:
    try:
        entry = json.loads(_path(key).read_bytes())
    except (OSError, ValueError, RuntimeError):
        return None
    if isinstance(entry, dict) and entry.get("key") == key and isinstance(entry.get("value"), str):
        return entry["value"]
    return None


def save(key: str, value: str) -> None:
    """Writes atomically, so processes can share the folder. A folder that refuses costs speed."""
    with contextlib.suppress(OSError, RuntimeError):  # RuntimeError: there is no home folder
        path = _path(key)
        path.parent.mkdir(parents=True, exist_ok=True)
        descriptor, draft = tempfile.mkstemp(dir=path.parent, suffix=".plan")
        with os.fdopen(descriptor, "w") as file:
            json.dump({"key": key, "value": value}, file)
        os.replace(draft, path)
        entries = [entry for entry in os.scandir(path.parent) if entry.name.endswith(".plan")]
        if len(entries) > _MOST_ENTRIES:
            entries.sort(key=lambda entry: entry.stat().st_mtime_ns)
            for entry in entries[: len(entries) // 2]:
                os.unlink(entry)


def _path(key: str) -> Path:
    root = os.environ.get("RLBUFFERS_CACHE_DIR") or Path(
        os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "rlbuffers"
    )
    digest = hashlib.sha256(f"{_FORMAT} {key}".encode()).hexdigest()[:32]
    return Path(root, "conv", f"{digest}.plan")
