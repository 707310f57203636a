"""Why a function is not captured: each cause, at the line of the user's code that led to it."""

import functools
import os
import sys
import sysconfig
from collections.abc import Iterable
from types import CodeType, FrameType
from typing import NamedTuple

# Their code has no effect that a replay would miss, but on the objects that it is given.
_TRUSTED = {"rlbuffers", "torch", "numpy", "triton", "numba", "llvmlite", "cudnn"}
ALGORITHMS = ("rlbuffers.agents", "rlbuffers.adapters", "rlbuffers.envs", "rlbuffers.training")
CHANGES_SETTING = "changes {} within the call. Set it outside, before the call."
_MOST_VARIABLES = 3  # that one line of a message names


class Cause(NamedTuple):
    """`text` has `{}` in the place of the `variable`, if there is one."""

    where: str
    text: str
    variable: str = ""
    only_on_cpu: bool = False  # a GPU would not have this cause, so the CPU gives no warning


class CannotCapture(Exception):
    """Raised before a call has had any effect. Unless it is `for_good`, it is reviewed later."""

    def __init__(self, *causes: Cause, for_good: bool = False) -> None:
        super().__init__(*causes)
        self.causes = causes
        self.for_good = for_good

    def __str__(self) -> str:
        variables: dict[tuple[str, str], dict[str, None]] = {}
        for cause in sorted(self.causes, key=_place):
            variables.setdefault((cause.where, cause.text), {})[cause.variable] = None
        lines = (
            f"{where} {text.replace('{}', _listed(names))}"
            for (where, text), names in variables.items()
        )
        return "".join(f"\n  {line}" for line in lines)


def _place(cause: Cause) -> tuple[str, int]:
    file, _, line = cause.where.rpartition(":")
    return file, int(line) if line.isdigit() else 0


def _listed(names: Iterable[str]) -> str:
    first, *others = names
    more = ", ..." if len(others) >= _MOST_VARIABLES else ""
    return ", ".join([first, *others][:_MOST_VARIABLES]) + more


def module_of(frame: FrameType) -> str:
    return frame.f_globals.get("__name__") or ""


@functools.cache
def is_standard(module: str) -> bool:
    """Whether it is of Python's standard library, and not a user's file of the same name."""
    if (package := module.partition(".")[0]) not in sys.stdlib_module_names:
        return False
    file = getattr(sys.modules.get(package), "__file__", None)
    return file is None or file.startswith(sysconfig.get_path("stdlib"))


@functools.cache
def is_trusted(module: str) -> bool:
    is_generated = module.startswith("namedtuple_")
    return module.partition(".")[0] in _TRUSTED or is_generated or is_standard(module)


def is_users(frame: FrameType) -> bool:
    """Whether the frame runs code that the user can edit."""
    return not is_trusted(module_of(frame)) and "-packages" not in frame.f_code.co_filename


def at(code: CodeType, line: int | None = None) -> str:
    return f"{os.path.basename(code.co_filename)}:{line or code.co_firstlineno}"


def locate(frame: FrameType | None) -> str:
    """The innermost line of the user's that led to `frame`, within the captured function.

    Where there is none, it is that of another library, or else of one of our algorithms.
    """
    installed = ours = None
    while frame is not None and (module := module_of(frame)) != "rlbuffers.graphs.calls":
        if is_users(frame):
            return at(frame.f_code, frame.f_lineno)
        if installed is None and not is_trusted(module):
            installed = frame
        if ours is None and module.startswith(ALGORITHMS):
            ours = frame
        frame = frame.f_back
    found = installed or ours
    return at(found.f_code, found.f_lineno) if found else "It"
