"""A run's folder: its lock, its config and its result."""

import contextlib
import errno
import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from omegaconf import DictConfig, OmegaConf
from omegaconf.errors import OmegaConfBaseException
from yaml import YAMLError

from rlbuffers.files import replace
from rlbuffers.ops.torch_internals import pytree
from rlbuffers.training.config.schema import checked_config, resolved
from rlbuffers.training.errors import UsageError

CONFIG, RESULT = "config.yaml", "result.json"
STOPPED = "stopped_by_callback"  # an empty file, from before the final evaluation
_REFERENCE = re.compile(r"\$\{(oc\.select:)?(?!hydra)[\w.,]+\}")
_DEFAULT = re.compile(r"\$\{oc\.select:(agent_defaults|env\.(total_steps|compressible|explodes))")


@contextlib.contextmanager
def locked(folder: Path) -> Iterator[None]:
    """The lock ends with the process, however that ends, and workers do not inherit it."""
    import fcntl

    folder.mkdir(parents=True, exist_ok=True)
    with open(folder / ".lock", "a") as file:
        try:
            fcntl.lockf(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.EACCES, errno.EAGAIN):  # others: a file system without locks
                raise UsageError(
                    f"Another process is writing the run {folder}. Wait for it, or choose another "
                    f"hydra.run.dir."
                ) from None
        yield


def write_config(folder: Path, config: DictConfig) -> None:
    text = OmegaConf.to_yaml(as_written(config))
    replace(folder / CONFIG, lambda file: file.write(text.encode()))


def as_written(config: DictConfig) -> dict[str, Any]:
    """References between keys stay, so that they follow an override on a resume."""

    def kept(raw: Any, value: Any) -> Any:
        if isinstance(raw, dict):
            return {key: kept(raw[key], value[key]) for key in raw}
        is_reference = isinstance(raw, str) and _REFERENCE.fullmatch(raw)
        return raw if is_reference and not _DEFAULT.match(raw) else escaped(value)

    plain = kept(*(OmegaConf.to_container(config, resolve=resolve) for resolve in (False, True)))
    plain.pop("agent_defaults", None)
    return {**plain, "resume": None, "evaluate": None}


def escaped(value: Any) -> Any:
    """Text that looks like a reference must stay text."""
    return pytree.tree_map_only(str, lambda text: text.replace("${", "\\${"), value)


def read_config(folder: Path) -> DictConfig:
    try:
        config: Any = OmegaConf.load(folder / CONFIG)
        checked_config(resolved(config))
    except (YAMLError, ValueError, OSError, OmegaConfBaseException) as error:
        cause = " ".join(str(error).split())
        raise UsageError(f"{folder / CONFIG} is damaged or cut off: {cause}") from None
    return config


def write_result(folder: Path, result: dict[str, Any]) -> None:
    replace(folder / RESULT, lambda file: file.write(json.dumps(result, indent=2).encode() + b"\n"))


def run_of(path: str | Path) -> Path:
    """The run that `path` is, or of which it is a checkpoint."""
    given = Path(path).expanduser().resolve()
    folder = given.parent.parent if given.parent.name == "checkpoints" else given
    if not (folder / CONFIG).is_file():
        raise UsageError(f"{path} is not the folder of a run: it has no {CONFIG}.")
    return folder
