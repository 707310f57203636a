"""`capture`: chooses the record that a call is replayed from, or has it run eagerly."""

import functools
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, TypeVar, overload

import torch

from rlbuffers.graphs.arguments import Arguments
from rlbuffers.graphs.optimizers import Optimizers, return_counts
from rlbuffers.graphs.record import CannotRecord, Record
from rlbuffers.graphs.surroundings import Surroundings
from rlbuffers.memory.graph_safety import capturing
from rlbuffers.memory.pinning import resolve_device
from rlbuffers.ops.torch_internals import CAN_RECORD_OPERATORS

R = TypeVar("R")

MAX_RECORDS = 32
# Recording anew pays after some tens of replays. So many times in a row without, it is given up.
_PAYING_REPLAYS = 50
_MAX_WASTED_RECORDS = 8


class _TooMany(CannotRecord):
    pass


class _ThisThread(threading.local):
    in_a_record = False


_this_thread = _ThisThread()


@overload
def capture(
    function: Callable[..., R], /, *, device: Any = None, strict: bool = False
) -> "Captured[R]": ...
@overload
def capture(
    *, device: Any = None, strict: bool = False
) -> Callable[[Callable[..., R]], "Captured[R]"]: ...
def capture(function: Any = None, /, *, device: Any = None, strict: bool = False) -> Any:
    """Makes a function or method replay a graph of itself, after a few eager calls.

    Calls have the plain function's results, and its effects on tensors, gradients, buffers and
    torch's generators. Its Python no longer runs, so counters and branches on them freeze.
    Arrays and tensors among the arguments are inputs, and arrive as tensors on `device`: by
    default CUDA where there is one. Their shapes and the other arguments choose the graph.

    What cannot be recorded stays eager, with one warning. With `strict`, it raises `RuntimeError`.
    """
    if function is None:
        return functools.partial(capture, device=device, strict=strict)
    if not callable(function):
        raise ValueError(f'capture takes a function, not {function!r}. For a device: device="cpu".')
    return Captured(function, device, strict)


class _Records:
    """Those for one form of the arguments: one for each mode of the function's surroundings."""

    def __init__(self, surroundings: Surroundings, wasted: int = 0) -> None:
        self.surroundings = surroundings
        self.by_mode: dict[Any, Record] = {}
        self.discovered = False
        self.wasted = wasted
        self.obstacle: str | None = None


class Captured(Generic[R]):
    """`captured` is whether the latest call was a replay."""

    def __init__(
        self,
        function: Callable[..., R],
        device: Any,
        strict: bool = False,
        name: str | None = None,
        fuse: bool = False,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self.captured = False
        self._function, self._named_device, self._strict = function, device, strict
        self._fuse = fuse
        self._name = name or getattr(function, "__qualname__", type(function).__name__)
        self._attribute: str | None = None  # under which instances keep their own, for a method
        self._records: dict[Any, _Records] = {}
        self._latest: Record | None = None
        self._warned = False
        self._lock = threading.RLock()

    @functools.cached_property
    def _device(self) -> torch.device:
        return resolve_device(self._named_device)  # not earlier: decorating must not start CUDA

    def __call__(self, *args: Any, **kwargs: Any) -> R:
        if torch.compiler.is_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        arguments = Arguments(args, kwargs)
        if _this_thread.in_a_record or capturing():  # this call is part of another graph
            return arguments.call_plainly(self._function, self._device)
        with self._lock:
            self.captured, _this_thread.in_a_record = False, True
            try:
                return self._call(arguments)
            except CannotRecord as refusal:
                self._report(refusal)
            finally:
                _this_thread.in_a_record = False
        return arguments.call_plainly(self._function, self._device)

    def repeat_unchecked(self) -> Any:
        """A call without arguments, by one who knows that since the last call nothing has changed
        but the values of tensors and learning rates. It saves reading the surroundings."""
        if self.captured and self._latest is not None and self._latest.repeats_as_it_is:
            return self._latest.repeat()
        return self()

    def _call(self, arguments: Arguments) -> Any:
        records, key = self._records_for(arguments)
        if records.obstacle:
            raise CannotRecord(records.obstacle)
        now = records.surroundings.read()
        if now is None:
            records = self._records[key] = self._afresh(records)
            return self._call(arguments)
        if not records.discovered:
            result = Record(self._function, self._device, records.surroundings).discover(arguments)
            records.discovered = True
            return result
        if (record := records.by_mode.get(mode := now.mode)) is None:
            if records.by_mode:
                self._require_room()
            record = Record(self._function, self._device, records.surroundings)
            records.by_mode[mode] = record
        replays = record.replays
        try:
            result = record(arguments, now)
        except CannotRecord as refusal:
            self._give_up(records, str(refusal))
            raise
        if record.outdated:
            records.by_mode.clear()
            self._count_waste(records)
        self.captured, self._latest = record.replays > replays, record
        return result

    def _records_for(self, arguments: Arguments) -> tuple[_Records, Any]:
        if arguments.obstacle:
            raise CannotRecord(arguments.obstacle)
        kind = self._device.type
        autocast = torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind)
        key = (arguments.key, torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)
        try:
            records = self._records.get(key)
        except TypeError as error:
            raise CannotRecord(f"an argument cannot choose a graph ({error})") from None
        if records is None:
            self._require_room()
            records = self._records[key] = _Records(self._unknown())
            records.obstacle = _obstacle_on(self._device)
        return records, key

    def _unknown(self) -> Surroundings:
        return Surroundings(self._function, Optimizers(self._device, self._fuse))

    def _afresh(self, old: _Records) -> _Records:
        paid = sum(record.replays for record in old.by_mode.values()) >= _PAYING_REPLAYS
        records = _Records(self._unknown(), 0 if paid else old.wasted)
        self._count_waste(records)
        return records

    def _count_waste(self, records: _Records) -> None:
        records.wasted += 1
        if records.wasted > _MAX_WASTED_RECORDS:
            records.obstacle = (
                "its modules, or its optimisers' state or settings, keep being replaced. Only the "
                "learning rate of torch's own optimisers may change at every step"
            )

    def _give_up(self, records: _Records, reason: str) -> None:
        for optimizer in records.surroundings.optimizers.found():
            return_counts(optimizer)
        records.by_mode.clear()
        records.surroundings, records.obstacle = self._unknown(), reason

    def _require_room(self) -> None:
        if sum(len(records.by_mode) or 1 for records in self._records.values()) >= MAX_RECORDS:
            raise _TooMany(
                f"it has had {MAX_RECORDS} different shapes, values or modes. Pass a number that "
                f"changes as a tensor or an array"
            )

    def _report(self, refusal: CannotRecord) -> None:
        reason = str(refusal).rstrip(".")
        if self._strict:
            raise RuntimeError(f"{self._name} cannot be captured: {reason}.") from refusal.__cause__
        # On the CPU the gain is small, and a buffer's own calls can never be recorded.
        if not self._warned and (self._device.type != "cpu" or isinstance(refusal, _TooMany)):
            self._warned = True
            message = f"{self._name} is not captured, and runs eagerly: {reason}."
            warnings.warn(message, RuntimeWarning, stacklevel=3)

    def __set_name__(self, owner: type, name: str) -> None:
        self._attribute = f"_captured_{owner.__qualname__}_{name}"

    def __get__(self, instance: Any, owner: type | None = None) -> "Captured[R]":
        """As a method: each instance has records of its own."""
        if instance is None:
            return self
        attribute = self._attribute or f"_captured_{self._name}"
        bound = vars(instance).get(attribute)
        if bound is None or bound.__wrapped__.__self__ is not instance:  # a copy has its original's
            method = types.MethodType(self._function, instance)
            bound = _Bound(method, self._named_device, self._strict)
            vars(instance)[attribute] = bound
        return bound

    def __reduce__(self) -> Any:
        """A copy has no records."""
        if isinstance(self._function, types.FunctionType):
            return self._function.__qualname__  # by name, as the function that it stands for
        return Captured, (self._function, self._named_device, self._strict, self._name, self._fuse)


class _Bound(Captured[R]):
    def __reduce__(self) -> Any:
        return type(None), ()  # a copy of the instance makes its own at the first call


def _obstacle_on(device: torch.device) -> str | None:
    if not CAN_RECORD_OPERATORS:
        return f"torch {torch.__version__} lacks what rlbuffers watches operators with"
    if device.type not in ("cpu", "cuda"):
        return f"{device.type} has no graphs"
    if device.type == "cuda" and torch.cuda.get_allocator_backend() != "native":
        return (
            "PYTORCH_CUDA_ALLOC_CONF sets backend:cudaMallocAsync, and it needs torch's allocator"
        )
    return None
