"""Under SLURM, a job that is warned requeues itself, and finds its run when it restarts."""

import json
import os
import subprocess
import sys
from pathlib import Path
from typing import Any

from lightning.pytorch.plugins.environments import SLURMEnvironment

_MARK = "slurm_job"


def requeue_signal(plugins: Any) -> int | None:
    """Returns SIGUSR1, unless a `SLURMEnvironment` among the trainer's plugins says otherwise."""
    if not SLURMEnvironment.detect():
        return None
    given = plugins if isinstance(plugins, list) else [plugins]
    environment = next((p for p in given if isinstance(p, SLURMEnvironment)), SLURMEnvironment())
    return environment.requeue_signal if environment.auto_requeue else None


def requeue() -> None:
    try:
        subprocess.run(["scontrol", "requeue", _job()], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        print(f"The job could not be requeued: {error}", file=sys.stderr)


def mark(folder: Path, overrides: list[str]) -> None:
    if SLURMEnvironment.detect():
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _MARK).write_text(_identity(overrides))


def earlier_run(folder: Path, overrides: list[str]) -> Path | None:
    """Finds where this command ran before its job was requeued. That folder has another time in its
    name, or in a sweep, in its parent's."""
    if not (SLURMEnvironment.detect() and os.environ.get("SLURM_RESTART_COUNT", "0") != "0"):
        return None
    marks = [*folder.parent.glob(f"*/{_MARK}"), *folder.parent.parent.glob(f"*/*/{_MARK}")]
    return next((m.parent for m in sorted(marks) if m.read_text() == _identity(overrides)), None)


def _job() -> str:
    if "SLURM_ARRAY_JOB_ID" in os.environ:
        return f"{os.environ['SLURM_ARRAY_JOB_ID']}_{os.environ.get('SLURM_ARRAY_TASK_ID')}"
    return os.environ.get("SLURM_JOB_ID", "")


def _identity(overrides: list[str]) -> str:
    return json.dumps([_job(), *overrides])
