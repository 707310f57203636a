"""`Trace`: watches the operators of one real call, to learn whether a graph can stand for it."""

import contextlib
import inspect
import itertools
import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rlbuffers.graphs.causes import Cause, locate
from rlbuffers.graphs.gradients import Leaf
from rlbuffers.memory.containers import leaves_of
from rlbuffers.ops.torch_internals import (
    TorchDispatchMode,
    id_of_storage,
    is_zero_tensor,
    schema_of,
    storage_id,
)

aten: Any = torch.ops.aten

Signature = list[tuple[Any, ...]]

READS_VALUES = "reads a tensor on the host, with {}. Return the tensor, and read it outside."
_BRANCHES = "branches on a tensor. Use torch.where, or decide outside and pass a flag."
_DIFFERS = (
    "makes two calls differ, at {}: it reads state that is hidden in C, or a tensor is replaced. "
    "Pass that as an argument, or write the tensor in place."
)
_UNUSUAL = "gives {} a tensor that is sparse, nested or of a subclass. Use a plain one."
_ELSEWHERE = "works on %s, not on %s, in {}. Do that outside, and pass the result."

# These read a tensor without an operator, so a graph would miss whatever came of it.
_RAW_READS = (Tensor.numpy, Tensor.__array__, Tensor.tolist, Tensor.__float__, Tensor.__index__)
_PRINTS = (Tensor.__repr__, Tensor.__format__)
_ADDRESS_READS = (Tensor.data_ptr, Tensor.__dlpack__)  # on a GPU, kernels are launched with them
_SPLITS = (torch.tensor_split, Tensor.tensor_split)
_FROM_LISTS = (torch.tensor, torch.as_tensor, torch.asarray, Tensor.new_tensor)
_BACKWARD_PASSES = (Tensor.backward, torch.autograd.backward, torch.autograd.grad)
_COPIES = (aten.copy_, aten._to_copy, aten.to)  # noqa: SLF001
_MASKED = (aten.index, aten.index_put, aten.index_put_)
_CHECKS_LINALG = aten._linalg_check_errors  # noqa: SLF001
_PACKS = aten._pack_padded_sequence  # noqa: SLF001


class Trace(TorchDispatchMode):
    """`causes` say why the call cannot be replayed, with one for each line of the user's.

    Not every cause can be seen in one call. So a trace is trusted only if it repeats the signature
    of an `earlier` one, and `difference` is where it first does not.
    """

    def __init__(
        self, device: torch.device, inputs: list[tuple[Tensor, Tensor]], earlier: Signature | None
    ) -> None:
        """`inputs` has each of the caller's tensors, and the copy that the function gets."""
        super().__init__()
        self.device = device
        self.causes: dict[Any, Cause] = {}
        self.difference: Cause | None = None
        self.signature: Signature = []
        self.paused = self.worked = self.freed_graph = False
        self.calling = "item"  # the function of torch's that the operators come from
        # On a GPU, ops that would avoid their own kernels under a tracer must not do so here.
        self.only_watches = device.type == "cuda"
        self.owners: list[Any] = []  # objects whose memory kernels read without an operator
        self.watch: Any = None  # follows the call's Python, if any does
        self.generators: list[torch.Generator] = []
        self.leaves: dict[int, Leaf] = {}  # as the call found them
        # Memory that was there before the call. It is held, so that its ids stay its own.
        self.older_memory: dict[int, torch.UntypedStorage] = {}
        self.older_tensors: dict[int, weakref.ref[Tensor]] = {}
        # Other memory has a negative number, by which two traces can be compared.
        self._new_numbers = itertools.count(-1, -1)
        self._numbers = {storage_id(tensor): next(self._new_numbers) for _, tensor in inputs}
        self._passed = dict(self._numbers)  # inputs and gradients, which are others in each call
        self._grads: set[int] = set()
        self._grad_numbers = itertools.count(-(1 << 40), -1)
        self._earlier = earlier
        self._touched: set[int] = set()
        self._used: set[int] = set()
        self._inputs = inputs
        self._written_inputs: dict[int, str] = {}  # by the id of the copy, where
        self.written_memory: set[int] = set()  # of the older memory

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        with _Functions(self), self:
            yield

    def let_go(self) -> None:
        """Drops what the trace needed only for the length of the call."""
        self.leaves = {}
        self.owners = []
        self._inputs = []
        self.written_memory &= self.older_memory.keys()  # other ids may be used again

    def refuse(self, text: str, variable: Any = "", only_on_cpu: bool = False) -> None:
        where = locate(inspect.currentframe())
        self.causes.setdefault(where, Cause(where, text, str(variable), only_on_cpu))

    def refuse_host_work(self, reason: str) -> None:
        """Notes work on the host as a cause, which explains whatever else is wrong on its line."""
        where = locate(inspect.currentframe())
        text = "cannot be replayed: {}"
        self.causes[where] = Cause(where, text, reason, only_on_cpu=self.device.type == "cpu")

    def depend_on(self, owner: Any) -> None:
        self.owners.append(owner)
        self.worked = True
        self.sign("a call of the buffer", [id(owner)])

    def note_count(self, owner: Any, what: str, read: Callable[[], Any]) -> None:
        if self.watch is not None:
            self.watch.note_count(owner, what, read)

    def note_tensor(self, tensor: Tensor) -> None:
        """Notes a tensor that was there before the call, and that the call has not changed yet."""
        if not _is_ordinary(tensor) or self._number(tensor) < 0:
            return
        self.older_tensors[id(tensor)] = weakref.ref(tensor)
        known = self.leaves.get(id(tensor))
        if tensor.is_leaf and (known is None or known.tensor() is not tensor):
            self.leaves[id(tensor)] = leaf = Leaf.of(tensor)
            if leaf.grad is not None and _is_ordinary(leaf.grad):
                self._grads.add(memory := storage_id(leaf.grad))
                self._passed[memory] = self._numbers[memory] = next(self._grad_numbers)

    def note_call(self, name: str, inputs: list[Tensor]) -> None:
        """Notes a use of these tensors whose operators are not watched."""
        if not all(map(_is_ordinary, inputs)):
            return self.refuse(_UNUSUAL, name)
        self.sign(name, inputs)
        self._used.update(map(self._number, inputs))

    def sign(self, name: Any, parts: Iterable[Any]) -> None:
        self._append((name, *map(self._describe, parts)))

    def touch(self, parts: Iterable[Any]) -> None:
        self._touched.update(map(id, tensors_in(parts)))

    def touched(self, tensor: Tensor) -> bool:
        """Whether the call so much as asked for the shape of this tensor, which it did not make."""
        return id(tensor) in self._touched

    def is_new(self, tensor: Tensor) -> bool:
        return _is_ordinary(tensor) and self._number(tensor) < 0

    def moves(self, tensor: Tensor, data: Tensor) -> bool:
        """Whether `tensor.data = data` gives other memory to a tensor that was there before."""
        if not (_is_ordinary(tensor) and _is_ordinary(data)):
            return False
        memory = storage_id(tensor)
        return memory != storage_id(data) and (self._number(tensor) > 0 or memory in self._grads)

    def used(self, passed: Tensor) -> bool:
        return _is_ordinary(passed) and self._passed.get(storage_id(passed)) in self._used

    def where_written(self, passed: Tensor) -> str | None:
        return self._written_inputs.get(id(passed))

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op.namespace == "profiler":
            return op(*args, **kwargs)
        if self.paused:
            return self._run_unseen(op, args, kwargs)
        self.worked = True
        parts = leaves_of((args, kwargs))
        inputs = tensors_in(parts)
        if not all(map(_is_ordinary, inputs)):
            self.refuse(_UNUSUAL, op)
            return op(*args, **kwargs)
        if op is aten.lift_fresh.default:  # torch.tensor(...)
            self._numbers[storage_id(args[0])] = next(self._new_numbers)
        entry = (op, *map(self._describe, parts))
        try:
            result = op(*args, **kwargs)
        except Exception:
            self.refuse("goes on after an error in {}. Check for that with tensors instead.", op)
            raise
        self._note_writes(op, args, kwargs)
        outputs = tensors_in(leaves_of(result))
        if not all(map(_is_ordinary, outputs)):
            self.refuse(_UNUSUAL, op)
            return result
        shared = set(map(storage_id, inputs))
        fresh = [i for i, tensor in enumerate(outputs) if storage_id(tensor) not in shared]
        self._numbers.update({storage_id(outputs[i]): next(self._new_numbers) for i in fresh})
        # Other libraries' schemas may hide a write, as those of torch's collectives do.
        is_pure = op.namespace == "aten" and not schema_of(op).is_mutable
        only_views = outputs and not fresh and is_pure
        # On the CPU, one_hot reads its input to check the range, as its scatter does anyway.
        only_checks = self.calling == "one_hot of a given width" and not outputs
        if op is aten.lift_fresh.default:
            self._check_constant(result)
        elif only_views or only_checks:  # a view shows in the operators that use it
            if only_views:
                self._add_view(op, args, kwargs, result)
            return result
        else:
            self._append(entry)
            self._used.update(map(self._number, inputs))
            self._check(op, args, inputs, outputs)
        if not self.causes:
            self._add_operator(op, args, kwargs, result)
        return result

    def _add_operator(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Lets a subclass keep an operator."""

    def _add_view(self, op: Any, args: Any, kwargs: Any, result: Any) -> None:
        """Lets a subclass keep an operator that only makes views."""

    def _run_unseen(self, op: Any, args: Any, kwargs: Any) -> Any:
        """What it makes is older memory to the trace, though it may get the id of some freed."""
        result = op(*args, **kwargs)
        self._note_writes(op, args, kwargs)
        made, given = (
            filter(_is_ordinary, tensors_in(leaves_of(x))) for x in (result, (args, kwargs))
        )
        for memory in set(map(storage_id, made)) - set(map(storage_id, given)):
            self._numbers.pop(memory, None)
        return result

    def _append(self, entry: tuple[Any, ...]) -> None:
        place = len(self.signature)
        self.signature.append(entry)
        if self._earlier and not self.difference and self._earlier[place : place + 1] != [entry]:
            self.difference = Cause(locate(inspect.currentframe()), _DIFFERS, str(entry[0]))

    def _check(self, op: Any, args: Any, inputs: list[Tensor], outputs: list[Tensor]) -> None:
        packet = op.overloadpacket
        if op is aten.is_nonzero.default or self.calling == "__bool__":
            return self.refuse(_BRANCHES)
        if torch.Tag.data_dependent_output in op.tags or packet is _CHECKS_LINALG:
            return self.refuse(READS_VALUES, _as_call(self.calling))
        if packet in _MASKED:
            masked = any(i.dtype in (torch.bool, torch.uint8) for i in tensors_in(args[1]))
            # Assigning one number is a masked fill. Otherwise the shape is the mask's count.
            if masked and (packet is aten.index or args[2].numel() > 1):
                self.refuse("indexes with a mask, so a shape depends on values. Use torch.where.")
        elif packet is _PACKS or (
            torch.Tag.dynamic_output_shape in op.tags and packet is not aten.one_hot
        ):
            self.refuse("calls {}, whose shape depends on values. Pad and mask instead.", packet)
        if not (others := [t for t in inputs + outputs if t.device != self.device]):
            return
        elsewhere = _ELSEWHERE % (others[0].device, self.device)
        if self.device.type == "cpu" or not all(tensor.is_cpu for tensor in others):
            self.refuse(elsewhere, packet)
        elif packet in _COPIES and len(others) < len(inputs + outputs):
            if not all(self._number(t) > 0 and t.is_pinned() for t in others):
                self.refuse(
                    "copies to or from the host. Pass that in, or return it and move it outside."
                )
        # What the call itself makes on the host, without random numbers, is a constant.
        elif any(self._number(tensor) > 0 for tensor in others) or (
            torch.Tag.nondeterministic_seeded in op.tags and all(t.is_cpu for t in outputs)
        ):
            self.refuse(elsewhere, packet)

    def _check_constant(self, tensor: Tensor) -> None:
        if not tensor.is_cpu:
            self.refuse("makes a GPU tensor from Python values. Make it outside, or pass them in.")
        elif not tensor.untyped_storage().resizable():
            self.refuse("reads a NumPy array that is not among the arguments. Pass it as one.")
        else:
            self.sign("torch.tensor", [tensor.tolist()])

    def _note_writes(self, op: Any, args: Any, kwargs: Any) -> None:
        """An input and its copy are kept alike, since the function may reach both."""
        written = set(map(storage_id, filter(_is_ordinary, written_by(op, args, kwargs))))
        self.written_memory.update(written - self._numbers.keys())
        for source, copy in self._inputs if written else ():
            if storage_id(copy) in written:
                self._written_inputs[id(copy)] = locate(inspect.currentframe())
                written.add(storage_id(source.copy_(copy)))
        for source, copy in self._inputs if written else ():
            if storage_id(source) in written:
                self._written_inputs.setdefault(id(copy), locate(inspect.currentframe()))
                copy.copy_(source)

    def _number(self, tensor: Tensor) -> int:
        return self._numbers.get(memory := storage_id(tensor), memory)

    def _describe(self, part: Any) -> Any:
        """What must match between calls. For a tensor: which memory it views, and how."""
        if isinstance(part, torch.Generator) and part.device.type == "cuda":
            self.generators.append(part)
        if isinstance(part, torch.Generator | torch.ScriptObject):
            return type(part)
        if isinstance(part, torch.UntypedStorage):  # as cuDNN's RNNs give to `set_`
            return self._numbers.get(memory := id_of_storage(part), memory)
        if not isinstance(part, Tensor):
            return repr(part)  # a NaN is not equal to itself
        self._touched.add(id(part))
        if (number := self._number(part)) > 0:
            self.older_memory[number] = part.untyped_storage()
            self.note_tensor(part)
        elif storage_id(part) in self._grads:  # a replay takes them in any layout
            return part.dtype, part.shape
        return number, part.dtype, part.shape, part.stride(), part.storage_offset()


class _Functions(TorchFunctionMode):
    """Sees torch's functions as the user calls them, before they become operators."""

    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._reads = _RAW_READS + _PRINTS + (_ADDRESS_READS if trace.device.type == "cpu" else ())

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace = self._trace
        kwargs = kwargs or {}
        if trace.paused:
            return func(*args, **kwargs)
        trace.touch(leaves_of((args, kwargs)))
        name = getattr(func, "__name__", "")
        if func in self._reads or _reads_an_argument(func, [*args, *kwargs.values()]):
            trace.refuse(READS_VALUES, _as_call(name))
        if func in _BACKWARD_PASSES and not (
            kwargs.get("retain_graph") or kwargs.get("create_graph")
        ):
            trace.freed_graph = True
        if name == "__set__" and func.__self__ is Tensor.data and trace.moves(*args):
            trace.refuse("assigns to a tensor's .data. Write it in place, as with .data.copy_().")
        if func is nn.functional.one_hot and [*args[1:], *kwargs.values(), -1][0] != -1:
            name = "one_hot of a given width"
        outer, trace.calling = trace.calling, name
        try:
            return func(*args, **kwargs)
        finally:
            trace.calling = outer


def _reads_an_argument(func: Any, arguments: list[Any]) -> bool:
    if func in _SPLITS:
        return len(tensors_in(arguments)) > 1
    lists = [each for each in arguments if isinstance(each, list | tuple)]
    return func in _FROM_LISTS and bool(tensors_in(leaves_of(lists)))


def _as_call(name: str) -> str:
    return "print() or format()" if name in ("__repr__", "__format__") else f"{name.strip('_')}()"


def tensors_in(leaves: Iterable[Any]) -> list[Tensor]:
    return [leaf for leaf in leaves if isinstance(leaf, Tensor)]


def written_by(op: Any, args: Any, kwargs: Any) -> list[Tensor]:
    """The arguments that the operator's schema says it writes."""
    values = [
        args[i] if i < len(args) else kwargs.get(argument.name)
        for i, argument in enumerate(schema_of(op).arguments)
        if argument.alias_info and argument.alias_info.is_write
    ]
    return tensors_in(leaves_of(values))


def _is_ordinary(tensor: Tensor) -> bool:
    dense = tensor.layout == torch.strided and not tensor.is_nested
    return dense and type(tensor) in (Tensor, nn.Parameter) and not is_zero_tensor(tensor)
