"""`Watch`: follows the Python of one real call, through the interpreter's hook for profilers.

Debuggers and coverage use the other hook, that for tracers. If a profiler is running, the watch
takes that one in its place.
"""

import contextlib
import datetime
import random
import sys
import types
from collections.abc import Callable, Iterable, Iterator
from types import FrameType
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from rlbuffers.graphs.causes import ALGORITHMS, Cause, is_standard, is_trusted, locate, module_of
from rlbuffers.graphs.guards.bytecode import Access, Accesses, Attribute, Variable, accesses_of
from rlbuffers.graphs.guards.checks import Label
from rlbuffers.graphs.guards.conditions import Number
from rlbuffers.graphs.guards.escapes import follow_escapes
from rlbuffers.graphs.guards.reads import Reads
from rlbuffers.graphs.guards.scope import Found, Scope
from rlbuffers.graphs.guards.slots import CONTAINERS, is_a
from rlbuffers.graphs.trace import READS_VALUES
from rlbuffers.ops.torch_internals import (
    GLOBAL_MODULE_HOOKS,
    MODULE_CALL,
    MODULE_CALL_READS,
    MODULE_MEMBERS,
    without_torch_function,
)

_MOST_SLOTS = 20_000

# Other trusted code is followed where its caller is. The buffer and optimisers see to their own
# state, and torch's private modules have none of the user's.
_ALWAYS_FOLLOWED = (*ALGORITHMS, "rlbuffers.replay.hindsight", "torch.nn", "torch.distributions")
_NEVER_FOLLOWED = (
    *("rlbuffers.graphs", "rlbuffers.memory", "torch._", "torch.overrides", "torch.utils._py"),
    *("torch.utils._foreach_utils", "torch.optim.optimizer", "triton", "numba"),
)
_ONLY_ONCE = ("importlib", "_frozen_importlib", "warnings", "_py_warnings")

UNWATCHABLE = "cannot be watched: {}."
_MAKES_OPTIMIZER = "makes an optimiser, or loads its state. Do that outside."
_OUTSIDE = "calls {}, which a replay would not. Do that outside."
_SEEDS = (
    "seeds, saves or restores a generator of torch's, with {}. Do that outside; give "
    "torch.utils.checkpoint preserve_rng_state=False if its part draws nothing."
)
_SCHEDULES = "steps a learning rate's scheduler. Do that outside."
_GENERATOR_METHODS = {"manual_seed", "seed", "initial_seed", "get_state", "set_state", "set_offset"}
_SEEDING = {"manual_seed", "seed", "initial_seed", "get_rng_state", "set_rng_state"}
# For each module, its functions that act on the world.
_EFFECTS = {
    "torch.random": (_SEEDING, _SEEDS),
    "torch.cuda.random": (_SEEDING | {"manual_seed_all", "seed_all"}, _SEEDS),
    "torch.optim.optimizer": ({"__init__", "__setstate__"}, _MAKES_OPTIMIZER),
    "torch.serialization": ({"save", "load"}, _OUTSIDE),
    "torch.utils.tensorboard.writer": ({"add_scalar", "add_scalars", "add_text"}, _OUTSIDE),
    "logging": ({"_log"}, _OUTSIDE),
    "threading": ({"start"}, _OUTSIDE),
    "concurrent.futures.thread": ({"submit"}, _OUTSIDE),
}
_SYSTEM_MODULES = {"time", "posix", "io", "_io", "_socket", "_queue"}
# The hook for tracers does not show calls of functions written in C, so their names must do.
_SUSPECT_NAMES = {"print", "input", "open", "write", "time", "perf_counter", "monotonic", "now"}


def _attributes(names: Iterable[str], use: Any) -> Accesses:
    module = Variable("self", "argument")
    return Accesses([Access(Attribute(module, name), use, None) for name in names])


_OF_MODULE_CALL = _attributes((*MODULE_CALL_READS, "training"), "escape")  # scripts read that
# It is resumed for each module beneath it, and each time its `memo` would lead to all the others.
_OF_NAMED_MODULES = _attributes(["_modules"], "escape")


class Watch:
    """`roots` are objects that outlive the call, with their names."""

    def __init__(self, roots: Iterable[tuple[Any, str]], meet: Callable[[Any], None]) -> None:
        self.reads = Reads(meet)
        self.counts: dict[tuple[int, str], tuple[Number, Label]] = {}
        self._scopes: dict[FrameType, Scope] = {}
        self._ignored: FrameType | None = None  # a frame beneath which nothing is watched
        self._sees_c_calls = True
        for value, variable in roots:
            self.reads.keep(value, variable)
        for draw, variable in [(random.random, "random"), (np.random.random, "np.random")]:
            self.reads.keep_generator(draw.__self__, variable)  # type: ignore[attr-defined]

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        get, put, hook = sys.getprofile, sys.setprofile, self._on_event
        if get() is not None:
            get, put, hook, self._sees_c_calls = sys.gettrace, sys.settrace, self._on_trace, False  # type: ignore[assignment]
        if get() is not None:
            self._refuse(None, "cannot be watched while a profiler and a tracer both run.")
            yield
            return
        # Autograd's own threads would hide the hooks that a backward pass calls.
        with torch.autograd.set_multithreading_enabled(False):
            put(hook)
            try:
                yield
            finally:
                if get() == hook:
                    put(None)
                else:
                    self._refuse(None, "starts a profiler or a debugger. Start it outside.")
                self._scopes.clear()
                self._ignored = None

    def note_count(self, owner: Any, what: str, read: Callable[[], Any]) -> None:
        """Guards a count of the buffer's, unless the user's line only compares it."""
        frame = sys._getframe()  # noqa: SLF001
        while frame.f_back and module_of(frame).startswith(("rlbuffers.", "torch.")):
            frame = frame.f_back
        if what != "len({})" or (frame.f_code, frame.f_lineno) not in self.reads.tested_counts:
            label = Label(what.format(self.reads.name_of(owner)), locate(frame))
            self.counts.setdefault((id(owner), what), (Number.of(read, owner, ""), label))

    def _on_trace(self, frame: FrameType, event: str, argument: Any) -> Any:
        frame.f_trace_lines = False
        self._on_event(frame, event, argument)
        return self._on_trace

    def _on_event(self, frame: FrameType, event: str, argument: Any) -> None:
        if self._ignored is not None:
            if event == "return" and frame is self._ignored:
                self._ignored = None
            return
        try:
            if event == "call":
                self._on_call(frame)
            elif event == "return":
                self._on_return(frame, argument)
            elif event == "c_call":
                self._on_c_call(frame, argument)
        except Exception as error:  # it would surface in the user's code
            self._refuse(frame, UNWATCHABLE, repr(error))

    def _on_call(self, frame: FrameType) -> None:
        module = module_of(frame)
        code = frame.f_code
        names, effect = _EFFECTS.get(module, ((), ""))
        if code.co_name in names:
            self._refuse(frame, effect, "logging" if module == "logging" else f"{code.co_name}()")
            self._ignored = frame
        elif code.co_name == "step" and is_a(frame.f_locals.get("self"), LRScheduler):
            self._refuse(frame.f_back, _SCHEDULES)
            self._ignored = frame
        elif module.startswith(_ONLY_ONCE) and is_standard(module):
            self._ignored = frame
        elif module.startswith("torch.optim.") and is_a(frame.f_locals.get("self"), Optimizer):
            with without_torch_function():
                self.reads.keep(frame.f_locals["self"])
        elif self._follows(frame, module):
            with without_torch_function():
                self._enter(frame, module)

    def _follows(self, frame: FrameType, module: str) -> bool:
        if not is_trusted(module) or module.startswith(_ALWAYS_FOLLOWED):
            return True
        if module.startswith("rlbuffers.replay."):
            return module == "rlbuffers.replay.batch"
        if module == "torch.cuda":  # or all of os.environ would be a guard of any use of autocast
            return False
        return frame.f_back in self._scopes and not module.startswith(_NEVER_FOLLOWED)

    def _enter(self, frame: FrameType, module: str) -> None:
        code = frame.f_code
        reads = self.reads
        if len(reads.slots) > _MOST_SLOTS:
            return self._refuse(None, f"reads over {_MOST_SLOTS:,} Python values. Use tensors.")
        accesses = accesses_of(code, code.co_firstlineno)
        if module == "torch.nn.modules.module":
            accesses = _of_module_method(frame) or accesses
        self._scopes[frame] = scope = Scope(reads, frame, accesses)
        if accesses is _OF_MODULE_CALL:
            for hooks in GLOBAL_MODULE_HOOKS:
                reads.keep(hooks)
                scope.use(Found(hooks, "the hooks of all modules"), "escape")
        follow_escapes(scope)
        if not self._sees_c_calls and not scope.trusted:
            for name in (_SUSPECT_NAMES | _GENERATOR_METHODS).intersection(code.co_names):
                self._refuse(frame, _SEEDS if name in _GENERATOR_METHODS else _OUTSIDE, name)

    def _on_return(self, frame: FrameType, result: Any) -> None:
        self._scopes.pop(frame, None)
        if (caller := self._scopes.get(frame.f_back)) and (caller.loose or not caller.trusted):  # type: ignore[arg-type]
            caller.line = caller.frame.f_lineno
            with without_torch_function():
                caller.use(Found(result, self.reads.name_of(result)), "escape")
                follow_escapes(caller)

    def _on_c_call(self, frame: FrameType, function: Any) -> None:
        owner = function.__self__
        name = function.__name__
        if is_a(owner, types.ModuleType):
            acts = owner.__name__ in _SYSTEM_MODULES and name not in ("getpid", "fspath")
            acts |= function is print or function is input
        elif is_a(owner, Tensor):  # a trace misses these within a backward pass
            if name in ("numpy", "tolist") and _is_called_by_user(frame):
                self._refuse(frame, READS_VALUES, f"{name}()")
            return
        elif is_a(owner, torch.Generator):
            if name in _GENERATOR_METHODS and _is_called_by_user(frame):
                self._refuse(frame, _SEEDS, f"{name}()")
            return
        else:
            acts = type(owner).__module__ in _SYSTEM_MODULES
            if not is_trusted(type(owner).__module__) and not is_a(owner, (type, *CONTAINERS)):
                self._hand_to_extension(frame)
            acts |= owner is datetime.datetime and name in ("now", "utcnow", "today")
        if acts and _is_called_by_user(frame):
            self._refuse(frame, _OUTSIDE, f"{name}()")

    def _hand_to_extension(self, frame: FrameType) -> None:
        """Another library's C, such as pydantic's, may read any attribute of what it is given."""
        if (scope := self._scopes.get(frame)) and not scope.trusted and not scope.any_name:
            escaped, scope.escaped, scope.any_name = scope.escaped, set(), True
            with without_torch_function():
                for identity in escaped:
                    scope.use(Found(*self.reads.lasting(identity)), "escape")
                follow_escapes(scope)

    def _refuse(self, frame: FrameType | None, text: str, variable: str = "") -> None:
        self.reads.causes.append(Cause(locate(frame), text, variable))


def _of_module_method(frame: FrameType) -> Accesses | None:
    """`nn.Module`'s own plumbing is known, and following its code would add needless guards."""
    name = frame.f_code.co_name
    if name in ("__getattr__", "__setattr__", "__delattr__"):
        attribute = frame.f_locals["name"]
        use = "identity" if name == "__getattr__" else "store"
        return _attributes([] if attribute in MODULE_MEMBERS else [attribute], use)
    if name == "named_modules":
        return _OF_NAMED_MODULES
    if name in MODULE_CALL:
        return _OF_MODULE_CALL if name == MODULE_CALL[0] else Accesses()
    return None


def _is_called_by_user(frame: FrameType | None) -> bool:
    """Directly, or through the standard library."""
    while frame is not None and is_standard(module_of(frame)):
        frame = frame.f_back
    return frame is not None and not is_trusted(module_of(frame))
