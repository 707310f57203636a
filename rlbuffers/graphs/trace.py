"""`Trace`: watches the operators of one real call, to learn whether a graph can stand for it."""

import contextlib
import itertools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlbuffers.memory.containers import leaves_of
from rlbuffers.ops.torch_internals import TorchDispatchMode, is_zero_tensor, schema_of, storage_id

aten: Any = torch.ops.aten

# These read a tensor without an operator, so a graph would miss whatever came of it.
_RAW_READS = (Tensor.numpy, Tensor.__array__, Tensor.tolist)
_ADDRESS_READS = (Tensor.data_ptr, Tensor.__dlpack__)  # on a GPU, kernels are launched with them
_COPIES = (aten.copy_, aten._to_copy, aten.to)  # noqa: SLF001
_MASKED = (aten.index, aten.index_put, aten.index_put_)
_READS_VALUES = "it reads a tensor's values on the host, as .item() and `if tensor:` do"


class Trace(TorchDispatchMode):
    """`obstacle` says why the call cannot be replayed, if it has shown a reason.

    Not every reason can be seen in one call. So a trace is trusted only if it repeats another.
    `passed` are tensors that may be others in each call: inputs, and gradients.
    """

    def __init__(self, device: torch.device, passed: Iterable[Tensor]) -> None:
        super().__init__()
        self.device = device
        self.obstacle: str | None = None
        self.paused = False
        # On a GPU, ops that would avoid their own kernels under a tracer must not do so here.
        self.only_watches = device.type == "cuda"
        self.owners: list[Any] = []  # objects whose memory kernels read without an operator
        self.generators: list[torch.Generator] = []
        # Memory that was there before the call. It is held, so that its ids stay its own.
        self.older_memory: dict[int, torch.UntypedStorage] = {}
        self._older_tensors: dict[int, weakref.ref[Tensor]] = {}
        # Other memory has a negative number, by which two traces can be compared.
        self._new_numbers = itertools.count(-1, -1)
        self._numbers = {storage_id(tensor): next(self._new_numbers) for tensor in passed}
        self._passed = dict(self._numbers)
        self._used: set[int] = set()
        self._written: set[int] = set()
        self._signature: list[tuple[Any, ...]] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _DetectRawReads(self), self:
            yield

    def refuse(self, reason: str) -> None:
        self.obstacle = self.obstacle or reason

    def depend_on(self, owner: Any) -> None:
        self.owners.append(owner)
        self._signature.append(("a call of this package", id(owner)))

    def note_call(self, name: str, inputs: list[Tensor]) -> None:
        """For work on these tensors whose operators are not watched."""
        if not all(map(_is_ordinary, inputs)):
            return self.refuse(f"{name} gets a tensor that is sparse, nested or of a subclass")
        self._signature.append((name, *map(self._describe, inputs)))
        self._used.update(map(self._number, inputs))

    def used(self, passed: Tensor) -> bool:
        return self._passed.get(storage_id(passed)) in self._used

    def wrote(self, passed: Tensor) -> bool:
        return self._passed.get(storage_id(passed)) in self._written

    def compare(self, earlier: "Trace") -> None:
        """Refuses unless both ran the same operators and constants, on the same state."""
        pairs = itertools.zip_longest(self._signature, earlier._signature)  # noqa: SLF001
        if different := next((now or before for now, before in pairs if now != before), None):
            self.refuse(
                f"two calls differ at {different[0]}: a Python value changes between them, or a "
                f"tensor is replaced. Keep such state in a tensor, and write it in place"
            )

    def lasting_tensors(self, earlier: "Trace") -> list[Tensor]:
        """The tensor objects that both calls read, such as parameters. Others were temporary."""
        before = [reference() for reference in earlier._older_tensors.values()]  # noqa: SLF001
        now = self._older_tensors
        return [t for t in before if t is not None and id(t) in now and now[id(t)]() is t]

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused or op.namespace == "profiler":
            return op(*args, **kwargs)
        parts = leaves_of((args, kwargs))
        inputs = tensors_in(parts)
        if not all(map(_is_ordinary, inputs)):
            self.refuse(f"{op} gets a tensor that is sparse, nested or of a subclass")
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # torch.tensor(...)
            self._numbers[storage_id(args[0])] = next(self._new_numbers)
        self._signature.append((op, *map(self._describe, parts)))
        self._note_writes(op, args, kwargs)
        result = op(*args, **kwargs)
        outputs = tensors_in(leaves_of(result))
        if not all(map(_is_ordinary, outputs)):
            self.refuse(f"{op} makes a tensor that is sparse, nested or of a subclass")
            return result
        shared = set(map(storage_id, inputs))
        fresh = [i for i, tensor in enumerate(outputs) if storage_id(tensor) not in shared]
        self._numbers.update({storage_id(outputs[i]): next(self._new_numbers) for i in fresh})
        # Other libraries' schemas may hide a write, as those of torch's collectives do.
        is_pure = op.namespace == "aten" and not schema_of(op).is_mutable
        only_views = outputs and not fresh and is_pure
        if op is aten.lift_fresh.default:
            self._check_constant(result)
        elif not only_views:
            self._used.update(map(self._number, inputs))
            self._check(op, args, inputs, outputs)
        if self.obstacle is None and (op is aten.lift_fresh.default or not only_views):
            self._record(op, args, kwargs, result, fresh)
        return result

    def _record(self, op: Any, args: Any, kwargs: Any, result: Any, fresh: list[int]) -> None:
        """For a subclass. `fresh` are the places of the result's tensors that are no views."""

    def _check(self, op: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        if torch.Tag.data_dependent_output in op.tags or op is aten.is_nonzero.default:
            return self.refuse(_READS_VALUES)
        if op.overloadpacket in _MASKED:
            masked = any(i.dtype in (torch.bool, torch.uint8) for i in tensors_in(args[1]))
            # Assigning one number is a masked fill. Otherwise the shape is the mask's count.
            if masked and (op.overloadpacket is aten.index or args[2].numel() > 1):
                self.refuse("it indexes with a mask, so a shape depends on values. Use torch.where")
        elif torch.Tag.dynamic_output_shape in op.tags and op.overloadpacket is not aten.one_hot:
            self.refuse(f"the shape that {op} gives depends on values")
        if not (others := [t for t in inputs + outputs if t.device != self.device]):
            return
        if self.device.type == "cpu" or not all(tensor.is_cpu for tensor in others):
            self.refuse(f"{op} works on {others[0].device}, not on {self.device}")
        elif op.overloadpacket in _COPIES and len(others) < len(inputs + outputs):
            if not all(self._number(t) > 0 and t.is_pinned() for t in others):
                self.refuse(f"it copies between the host and {self.device}, which waits")
        # What the call itself makes on the host, without random numbers, is a constant.
        elif any(self._number(tensor) > 0 for tensor in others) or (
            torch.Tag.nondeterministic_seeded in op.tags and all(t.is_cpu for t in outputs)
        ):
            self.refuse(f"{op} works on the cpu, not on {self.device}")

    def _check_constant(self, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            self.refuse("it makes a GPU tensor from Python values. Make it once, outside")
        elif not tensor.untyped_storage().resizable():
            self.refuse("it reads a NumPy array that is not among its arguments")
        else:
            self._signature.append(("torch.tensor", repr(tensor.tolist())))

    def _note_writes(self, op: Any, args: Any, kwargs: Any) -> None:
        for i, argument in enumerate(schema_of(op).arguments):
            if argument.alias_info and argument.alias_info.is_write:
                value = args[i] if i < len(args) else kwargs.get(argument.name)
                self._written.update(map(self._number, tensors_in(leaves_of(value))))

    def _number(self, tensor: Tensor) -> int:
        return self._numbers.get(memory := storage_id(tensor), memory)

    def _describe(self, part: Any) -> Any:
        """What must match between calls. For a tensor: which memory it views, and how."""
        if isinstance(part, torch.Generator) and part.device.type == "cuda":
            self.generators.append(part)
        if isinstance(part, torch.Generator | torch.ScriptObject):
            return type(part)
        if not isinstance(part, Tensor):
            return repr(part)  # a NaN is not equal to itself
        if (number := self._number(part)) > 0:
            self.older_memory[number] = part.untyped_storage()
            self._older_tensors[id(part)] = weakref.ref(part)
        return number, part.dtype, part.shape, part.stride(), part.storage_offset()


class _DetectRawReads(TorchFunctionMode):
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._reads = _RAW_READS + (_ADDRESS_READS if trace.device.type == "cpu" else ())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in self._reads and not self._trace.paused:
            self._trace.refuse(_READS_VALUES)
        return func(*args, **(kwargs or {}))


def tensors_in(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def _is_ordinary(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return dense and type(tensor) in (Tensor, nn.Parameter) and not is_zero_tensor(tensor)
