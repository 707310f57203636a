"""`capture`: chooses the graph that a call is replayed from, or has it run eagerly."""

import contextlib
import functools
import threading
import types
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, Generic, TypeVar, overload

import torch

from rlbuffers.graphs.arguments import Arguments
from rlbuffers.graphs.cache import AuditFailed, Cache, CacheEntry
from rlbuffers.graphs.calls import Callee, start_of
from rlbuffers.graphs.causes import CannotCapture, Cause
from rlbuffers.graphs.compiling.recording import CannotCompile
from rlbuffers.graphs.optimizers import return_counts
from rlbuffers.memory.graph_safety import capturing
from rlbuffers.memory.pinning import resolve_device

R = TypeVar("R")

MAX_GRAPHS = 32
_CHECK_REPEATS_EVERY = 64
REPLAYS_THAT_REPAY_COMPILING = 50_000
_TOO_MANY = (
    f"has had {MAX_GRAPHS} different shapes, values or modes, last through {{}}. Pass a number "
    f"that changes as a tensor or np.float32, or pass only what depends on it, such as a flag."
)
_WRITES_INPUT = "is given a tensor that it also writes in place. Pass a clone."
_NOT_PLAIN = "gets a tensor that requires grad, or is sparse or of a subclass. Detach it."


class BrokenPromise(RuntimeError):
    """Raised by `repeat_unchecked`."""


class _ThisThread(threading.local):
    in_a_capture = False


_this_thread = _ThisThread()


@overload
def capture(
    function: Callable[..., R],
    /,
    *,
    device: Any = None,
    strict: bool = False,
    compile: bool = False,
) -> "Captured[R]": ...
@overload
def capture(
    *, device: Any = None, strict: bool = False, compile: bool = False
) -> Callable[[Callable[..., R]], "Captured[R]"]: ...
def capture(
    function: Any = None, /, *, device: Any = None, strict: bool = False, compile: bool = False
) -> Any:
    """Makes a function or method replay a graph of itself, after a few eager calls.

    Calls have the plain function's results and effects. The Python values that it reads are guards,
    and when one changes, the function is captured anew. Arrays and tensors among the arguments are
    inputs, and arrive as tensors on `device`: by default CUDA where there is one. Their shapes and
    the other arguments choose the graph.

    A function that changes Python values, or waits for the GPU, stays eager after one warning that
    lists the causes. With `strict`, it raises `RuntimeError`.

    With `compile`, torch's Inductor fuses the operators of the function. If that fails, the plain
    graph serves, after one warning.
    """
    if function is None:
        return functools.partial(capture, device=device, strict=strict, compile=compile)
    if not callable(function):
        raise ValueError(f'capture takes a function, not {function!r}. For a device: device="cpu".')
    return Captured(function, device, strict, compile=compile)


def should_compile(setting: bool | None, device: torch.device, updates: float) -> bool:
    """The rule for a trainer's `compile`, which None leaves to the length of the training."""
    if setting is None:
        return device.type == "cuda" and updates >= REPLAYS_THAT_REPAY_COMPILING
    if not isinstance(setting, bool):
        raise ValueError(f"compile must be True, False or None, not {setting!r}.")
    return setting


class Captured(Generic[R]):
    """`captured` is whether the latest call had a graph: it was a replay, or the audit of one.

    Each call that spends time on compiling runs within `while_compiling()`.
    """

    def __init__(
        self,
        function: Callable[..., R],
        device: Any,
        strict: bool = False,
        name: str | None = None,
        fuse: bool = False,
        compile: bool = False,
        while_compiling: Callable[[], AbstractContextManager[Any]] = contextlib.nullcontext,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.captured = False
        self._function = function
        self._named_device = device
        self._strict = strict
        self._fuse = fuse
        self._compiles = compile  # until that has failed
        self._while_compiling = while_compiling
        self._name = name or getattr(function, "__qualname__", type(function).__name__)
        self._attribute: str | None = None  # under which instances keep their own, for a method
        self._caches: dict[Any, Cache] = {}
        self._latest: CacheEntry | None = None
        self._optimizers: weakref.WeakSet[Any] = weakref.WeakSet()
        self._recent_causes: deque[list[Cause]] = deque(maxlen=2)
        self._overflow: list[dict[str, Any]] = []  # the first calls for which there was no room
        self._too_many: CannotCapture | None = None
        self._disproved: CannotCapture | None = None  # by an audit
        self._warned = False
        self._lock = threading.RLock()

    @functools.cached_property
    def _device(self) -> torch.device:
        return resolve_device(self._named_device)  # not earlier: decorating must not start CUDA

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        if _this_thread.in_a_capture or capturing():  # this call is part of another graph
            return arguments.call_plainly(self._function, self._device)
        with self._lock:
            self.captured = False
            _this_thread.in_a_capture = True
            try:
                return self._call(arguments)
            except CannotCompile as cause:
                self._stop_compiling(cause)
            except CannotCapture as refusal:
                self._report(refusal)
            finally:
                _this_thread.in_a_capture = False
        return arguments.call_plainly(self._function, self._device)

    @property
    def repeatable(self) -> CacheEntry | None:
        """The latest call's entry, if its replays leave all guards as they find them."""
        entry = self._latest
        return entry if self.captured and entry is not None and entry.repeats else None

    def repeat_unchecked(self, entry: CacheEntry | None = None, /, **kwargs: Any) -> Any:
        """Repeats the call with `kwargs` that left `entry` repeatable, by default the latest.

        The caller promises that only such calls have run since, and that nothing else has changed
        but the values of tensors and learning rates. It seldom checks the guards.
        """
        entry = entry or self.repeatable
        if entry is None:
            return self(**kwargs)
        is_checked = entry.is_due_for_audit or entry.replays % _CHECK_REPEATS_EVERY == 0
        if is_checked and self._compiles and not entry.is_compiled and entry.guards.hold():
            return self(**kwargs)  # it may be time to compile
        if is_checked and not entry.guards.hold():
            changed = [Cause(x.where, "reads {}.", x.variable) for x in entry.guards.failed()]
            raise BrokenPromise(f"{self._name} has had a value changed:{CannotCapture(*changed)}")
        if entry.is_due_for_audit:
            return self(**kwargs)
        follows_itself, self._latest = entry is self._latest, entry
        return entry.repeat(follows_itself)

    def _call(self, arguments: Arguments) -> Any:
        if (cache := self._cache_for(arguments)) is None:
            return self._overflowing(arguments)
        if self._compiles and not cache.is_worth_compiling:
            cache.drop_to_compile(REPLAYS_THAT_REPAY_COMPILING)
        if (entry := cache.find()) is None:
            self._latest = None
            if not (rests := cache.rests()):
                cache.note_miss(self._causes_seen())
            if rests or cache.refusal:
                return self._rest(cache, arguments)
            if cache.entries and not self._has_room():
                return self._overflowing(arguments)
            if not cache.is_warm:
                cache.is_warm = True
                return self._callee(cache).warm_up(arguments)
            cache.add(entry := CacheEntry(self._callee(cache), cache.copies_grads))
        if arguments.tensors and entry.writes_to(arguments.tensors):
            if entry.graph is not None:
                entry.graph.gradients.put_back()
            raise CannotCapture(Cause(entry.callee.start, _WRITES_INPUT))
        if entry.program is None:
            return self._run(entry, cache, arguments)
        assert entry.graph is not None
        with self._while_compiling():
            try:
                entry.advance_program()  # before the call's own work, so a Ctrl-C loses nothing
            except BaseException:
                entry.graph.gradients.put_back()
                raise
            return self._run(entry, cache, arguments)

    def _stop_compiling(self, cause: CannotCompile) -> None:
        """A graph that was recorded to be compiled holds more memory, so it is captured anew."""
        self._compiles = False
        self._latest = None
        for cache in self._caches.values():
            cache.entries = [x for x in cache.entries if x.is_compiled or not x.callee.compiles]
        message = f"{self._name} is not compiled: {cause}"
        warnings.warn(message, RuntimeWarning, stacklevel=3)

    @property
    def compiled(self) -> bool:
        """Whether the graph of the latest call has compiled code."""
        return self.captured and self._latest is not None and self._latest.is_compiled

    def _run(self, entry: CacheEntry, cache: Cache, arguments: Arguments) -> Any:
        was_verified = entry.is_verified
        try:
            result = entry(arguments)
        except CannotCapture as refusal:
            cache.entries.remove(entry)
            cache.refuse(refusal)
            raise
        except AuditFailed as failure:
            self._caches.clear()
            self._latest = None
            self._disproved = CannotCapture(failure.cause)
            raise RuntimeError(
                f"{self._name} did not do what its graph does, so its {entry.replays:,} replays "
                f"may have been wrong. This call was right, and later ones are eager:"
                f"{self._disproved}"
            ) from None
        if was_verified:
            self.captured = entry.graph is not None
            self._latest = entry
        else:
            self._recent_causes.append(entry.causes)
            self._optimizers.update(entry.callee.optimizers.found())
            cache.review(entry)
        return result

    def _rest(self, cache: Cache, arguments: Arguments) -> Any:
        if cache.refusal is None:
            return arguments.call_plainly(self._function, self._device)
        if self._optimizers and not any(each.entries for each in self._caches.values()):
            for optimizer in self._optimizers:
                return_counts(optimizer)
            self._optimizers.clear()
        raise CannotCapture(*cache.refusal.causes) from cache.refusal.__cause__

    def _overflowing(self, arguments: Arguments) -> Any:
        """Two such calls are watched, so that the refusal can name the other causes too."""
        if self._too_many is None:
            named = arguments.by_name(self._function)
            self._overflow.append({name: Arguments((v,), {}).key for name, v in named.items()})
            if len(self._overflow) <= self._recent_causes.maxlen:  # type: ignore[operator]
                result = (entry := CacheEntry(self._callee()))(arguments)
                self._recent_causes.append(entry.causes)
                return result
            first, *later = self._overflow
            names = [name for name in first if any(each.get(name) != first[name] for each in later)]
            start = start_of(self._function)
            causes = [Cause(start, _TOO_MANY, name) for name in names or ["its arguments or flags"]]
            self._too_many = CannotCapture(*causes, *self._causes_seen())
            self._overflow = []
        raise CannotCapture(*self._too_many.causes)

    def _cache_for(self, arguments: Arguments) -> Cache | None:
        if self._disproved:
            raise CannotCapture(*self._disproved.causes)
        if not arguments.are_plain:
            raise CannotCapture(Cause(start_of(self._function), _NOT_PLAIN))
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        modes = (torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)
        key = (arguments.key, modes, torch.get_default_dtype())
        if (cache := self._caches.get(key)) is None and self._has_room():
            cache = self._caches[key] = Cache()
            if obstacle := _obstacle_on(self._device):
                cause = Cause(start_of(self._function), "cannot be captured here: {}.", obstacle)
                cache.refuse(CannotCapture(cause, for_good=True))
        return cache

    def _callee(self, cache: Cache | None = None) -> Callee:
        compiles = self._compiles and cache is not None and cache.is_worth_compiling
        return Callee(self._function, self._device, self._fuse, compiles)

    def _has_room(self) -> bool:
        return sum(len(each.entries) or 1 for each in self._caches.values()) < MAX_GRAPHS

    def _causes_seen(self) -> list[Cause]:
        return [cause for causes in self._recent_causes for cause in causes]

    def _report(self, refusal: CannotCapture) -> None:
        if self._strict:
            raise RuntimeError(f"{self._name} cannot be captured:{refusal}") from refusal.__cause__
        is_expected = all(cause.only_on_cpu for cause in refusal.causes) and not self._compiles
        if not self._warned and not is_expected:
            self._warned = True
            message = f"{self._name} is not captured, and runs eagerly:{refusal}"
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_captured_{owner.__qualname__}_{name}"

    def __get__(self, instance: Any, owner: type | None = None) -> "Captured[R]":
        """Binds a method, so that each instance has graphs of its own."""
        if instance is None:
            return self
        attribute = self._attribute or f"_captured_{self._name}"
        bound = vars(instance).get(attribute)
        if bound is None or bound.__wrapped__.__self__ is not instance:  # a copy has its original's
            method = types.MethodType(self._function, instance)
            bound = _Bound(method, self._named_device, self._strict, compile=self._compiles)
            vars(instance)[attribute] = bound
        return bound

    def __reduce__(self) -> Any:
        """A copy has no graphs."""
        if isinstance(self._function, types.FunctionType):
            return self._function.__qualname__  # by name, as the function that it stands for
        options = (self._strict, self._name, self._fuse, self._compiles)
        return Captured, (self._function, self._named_device, *options)


class _Bound(Captured[R]):
    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the instance makes its own at the first call


def _obstacle_on(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return f"{device.type} has no graphs"
    if device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
        return (
            "PYTORCH_CUDA_ALLOC_CONF sets backend:cudaMallocAsync, and it needs torch's allocator"
        )
    return None
