"""`.grad` and `requires_grad` are Python's and not the graph's, so replays look after them."""

import operator
import sys
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from rlbuffers.ops.torch_internals import copies_of, foreach_copy, storage_id, storage_users


class Leaf(NamedTuple):
    """A tensor that can have a gradient, as it was at one moment."""

    tensor: weakref.ref[Tensor]
    grad: Tensor | None
    requires_grad: bool

    @classmethod
    def of(cls, tensor: Tensor) -> "Leaf":
        return cls(weakref.ref(tensor), tensor.grad, tensor.requires_grad)

    def restore(self) -> None:
        if (tensor := self.tensor()) is not None:
            tensor.grad = self.grad
            tensor.requires_grad = self.requires_grad


class Gradients:
    """What the captured call did to the leaves, which were `before` when it began.

    `read` are the ids of the leaves whose gradients it found and used. The gradients that it made
    are the graph's memory. They are handed out as they are, or with `copies` as copies.
    """

    def __init__(self, before: list[Leaf], read: set[int], copies: bool) -> None:
        self._copies = copies
        self._read: list[tuple[Leaf, bool]] = []  # and whether that gradient stays in its place
        self._made: list[Leaf] = []
        self._dropped: list[Leaf] = []
        self._switched: list[Leaf] = []
        self.settles = not copies  # a second replay in a row needs none of this
        for old in before:
            if (tensor := old.tensor()) is None:
                continue
            new = Leaf.of(tensor)
            if id(tensor) in read:
                self._read.append((old, new.grad is old.grad))
                self.settles &= new.grad is old.grad
            if new.grad is None and old.grad is not None:
                self._dropped.append(new)
            elif new.grad is not None and new.grad is not old.grad:
                self._made.append(new._replace(grad=new.grad.detach()))
            if new.requires_grad != old.requires_grad:
                self._switched.append(new)
            self.settles &= (new.grad is None, new.requires_grad) == (
                old.grad is None,
                old.requires_grad,
            )
        self._tensors = [leaf.tensor for leaf in self._made]
        self._grads = [leaf.grad for leaf in self._made if leaf.grad is not None]
        self._storages = list(map(storage_id, self._grads))
        self._users: list[int] = []
        self._moved: list[Leaf] = []
        self._borrowed: list[tuple[Tensor, Tensor, bool]] = []

    def are_held(self) -> bool:
        """Whether the caller still holds a gradient that the next replay would overwrite.

        It may leave the graph's gradients in the leaves. If no replay follows, call `put_back`.
        """
        if self._copies or not self._users:
            return False
        # The counts are those of when each gradient is in its place, which zero_grad() may change.
        pairs = zip(map(operator.call, self._tensors), self._grads, strict=True)
        self._moved = [Leaf.of(tensor) for tensor, grad in pairs if tensor.grad is not grad]  # type: ignore[arg-type,union-attr]
        del pairs
        if self._moved:
            self._hand_out(self._grads)
        held = any(map(operator.gt, self._count_users(), self._users))
        if held or self._read:
            self.put_back()
        return held

    def put_back(self) -> None:
        """Gives the leaves the gradients that `are_held` found there."""
        for leaf in self._moved:
            leaf.restore()
        self._moved = []

    def prepare(self) -> bool:
        """Puts the gradients that the graph adds to, or steps with, where it reads them, and says
        whether all were there already."""
        self._borrowed = []
        for leaf, stays in self._read:
            if (grad := leaf.tensor().grad) is not leaf.grad:  # type: ignore[union-attr]
                self._borrowed.append((leaf.grad, grad, stays))  # type: ignore[arg-type]
        if self._borrowed:
            own, given, _ = map(list, zip(*self._borrowed, strict=True))
            with torch.no_grad():
                self._earlier = copies_of(own)  # they may be the caller's, from an earlier call
                foreach_copy(own, given)
        return not self._borrowed

    def apply(self) -> None:
        self._moved = []
        if self._borrowed:
            borrowed, self._borrowed = self._borrowed, []
            with torch.no_grad():
                if kept := [(given, own) for own, given, stays in borrowed if stays]:
                    foreach_copy(*map(list, zip(*kept, strict=True)))
                foreach_copy([own for own, _, _ in borrowed], self._earlier)
        if self._grads:
            self._hand_out(copies_of(self._grads) if self._copies else self._grads)
        if not self._users:  # the first time, when only the graph and the leaves hold them
            self._users = self._count_users()
        for leaf in self._dropped:
            leaf.tensor().grad = None  # type: ignore[union-attr]
        for leaf in self._switched:
            leaf.tensor().requires_grad = leaf.requires_grad  # type: ignore[union-attr]

    def _hand_out(self, grads: list[Tensor]) -> None:
        for tensor, grad in zip(map(operator.call, self._tensors), grads, strict=True):
            if tensor.grad is not grad:  # type: ignore[union-attr]
                tensor.grad = grad  # type: ignore[union-attr]

    def _count_users(self) -> list[int]:
        return [*map(sys.getrefcount, self._grads), *map(storage_users, self._storages)]
