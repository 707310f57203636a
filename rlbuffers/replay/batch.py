"""`Batch`: the named tensors that a buffer hands out."""

from collections.abc import Callable, ItemsView, Iterator, KeysView, Mapping, Sequence, ValuesView
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from rlbuffers.checks import whole_number
from rlbuffers.memory.transfer import transfer
from rlbuffers.ops.torch_internals import pytree


class Batch:
    """Tensors, or nests of them, that share a first axis. Read and assign by attribute or name."""

    def __init__(self, fields: Mapping[str, Any] | None = None, /, **named: Any) -> None:
        for name, value in {**(fields or {}), **named}.items():
            setattr(self, name, value)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("keys", "get", "values", "items", "to", "split", "cat"):
            raise ValueError(f"{name!r} is a method of Batch, so it cannot be a field.")
        super().__setattr__(name, value)

    if TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any: ...

    def __getitem__(self, which: Any) -> Any:
        """A field by name, or the batch of some rows, by slice, index tensor or mask."""
        if not isinstance(which, str):
            return self._map(lambda tensor: tensor[which].contiguous())
        if which not in self.__dict__:
            raise KeyError(f"This batch has no field {which!r}. It has: {list(self.__dict__)}.")
        return self.__dict__[which]

    def __setitem__(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    def __contains__(self, name: str) -> bool:
        return name in self.__dict__

    def __iter__(self) -> Iterator[str]:
        return iter(self.__dict__)

    def __len__(self) -> int:
        """The size of the first axis."""
        return next((len(leaf) for leaf in pytree.tree_leaves(self) if _has_rows(leaf)), 0)

    def keys(self) -> KeysView[str]:
        return self.__dict__.keys()

    def get(self, name: str, default: Any = None) -> Any:
        return self.__dict__.get(name, default)

    def values(self) -> ValuesView[Any]:
        return self.__dict__.values()

    def items(self) -> ItemsView[str, Any]:
        return self.__dict__.items()

    def to(self, device: Any, non_blocking: bool = False) -> "Batch":
        """The batch on `device`, in one copy. Fields that are there already are not copied.

        `non_blocking` is for callers that pass it to every `to`: see `transfer` for what waits.
        """
        return transfer(self, device)

    def split(self, n: int) -> list["Batch"]:
        """`n` batches of equal size, in order, that share this one's memory."""
        n = whole_number(n, "n", 1)
        size, left = divmod(len(self), n)
        if left:
            raise ValueError(
                f"split(n) makes n batches of equal size, but {len(self)} rows do not divide "
                f"by {n}."
            )
        return [self[i * size : (i + 1) * size] for i in range(n)]

    @staticmethod
    def cat(batches: Sequence["Batch"], interleave: bool = False) -> "Batch":
        """The rows of all batches, one batch after another.

        With `interleave`, each batch's rows are spread evenly over the result instead, so that
        every part of a `split` has the same mix. Batches of one size simply take turns.
        """
        if not batches:
            raise ValueError("Batch.cat needs at least one batch.")
        names = list(batches[0])
        for batch in batches:
            if set(batch) != set(names):
                raise ValueError(f"Batches must have the same fields: {names} and {list(batch)}.")
        parts = [{name: batch[name] for name in names} for batch in batches]
        joined = Batch(
            pytree.tree_map(lambda *all: torch.cat(all) if _has_rows(all[0]) else all[0], *parts)
        )
        if not interleave or not len(joined):
            return joined
        device = next(leaf.device for leaf in pytree.tree_leaves(joined) if _has_rows(leaf))
        places = [
            (torch.arange(len(batch), device=device, dtype=torch.float64) + 0.5) / len(batch)
            for batch in batches
        ]
        return joined[torch.cat(places).argsort(stable=True)]

    def __getstate__(self) -> dict[str, Any]:
        # torch.save refuses views of one block that differ in dtype, and pickle would write the
        # whole block for each.
        return pytree.tree_map_only(Tensor, lambda t: t.detach().clone(), self.__dict__)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    def __copy__(self) -> "Batch":
        return Batch(self.__dict__)

    def __repr__(self) -> str:
        def brief(tensor: Tensor) -> str:
            return f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"

        shapes = pytree.tree_map_only(Tensor, brief, self.__dict__)
        return f"Batch({', '.join(f'{name}={shape}' for name, shape in shapes.items())})"

    def _map(self, function: Callable[[Tensor], Tensor]) -> "Batch":
        return pytree.tree_map(lambda leaf: function(leaf) if _has_rows(leaf) else leaf, self)


def _has_rows(leaf: Any) -> bool:
    return isinstance(leaf, Tensor) and leaf.dim() > 0


Mapping.register(Batch)  # so that libraries that walk collections find its tensors
pytree.register_pytree_node(
    Batch,
    lambda batch: (list(batch.__dict__.values()), list(batch.__dict__)),
    lambda values, names: Batch(dict(zip(names, values, strict=True))),
    serialized_type_name="rlbuffers.Batch",
    flatten_with_keys_fn=lambda batch: (
        [(pytree.MappingKey(name), value) for name, value in batch.items()],
        list(batch),
    ),
)
# Saved batches name the class by its public path, which outlasts this module's.
Batch.__module__ = "rlbuffers"
torch.serialization.add_safe_globals([Batch])
