"""An embedding table that names itself when it gets an id that it does not hold."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlbuffers.ops.debug import checked
from rlbuffers.ops.eager import is_exported
from rlbuffers.ops.indexing.errors import Caller, OnBadIndex, check_policy
from rlbuffers.ops.indexing.lookup import Read, can_fuse, lookup
from rlbuffers.ops.indexing.screening import check_index, divert, leaves_to_torch, with_spare


class SafeEmbedding(nn.Embedding):
    """`nn.Embedding`, in which a bad id reads as zeros, gets no gradient, and is reported.

    `name` appears in the `BadIndexError`. `on_bad_index` is "raise", "warn" or "zero" (no report).
    """

    # TorchScript sees no other attribute that a layer has only through its class.
    __constants__ = [*nn.Embedding.__constants__, "on_bad_index"]  # noqa: RUF012

    name: str = "SafeEmbedding"
    on_bad_index: OnBadIndex = "raise"

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: Any = None,
        dtype: torch.dtype | None = None,
        *,
        name: str = "SafeEmbedding",
        on_bad_index: OnBadIndex = "raise",
    ) -> None:
        check_policy(name, on_bad_index)
        super().__init__(
            num_embeddings,
            embedding_dim,
            padding_idx,
            max_norm,
            norm_type,
            scale_grad_by_freq,
            sparse,
            _weight,
            _freeze,
            device,
            dtype,
        )
        self.name = name
        self.on_bad_index = on_bad_index

    def forward(self, input: Tensor) -> Tensor:
        """Ids of any shape to [*shape, embedding_dim]."""
        if not torch.jit.is_scripting():  # noqa: SIM102 - TorchScript skips only a test of its own
            if not is_exported(input):
                return self._screened(input)
        if self.on_bad_index == "raise":
            return F.embedding(
                input,
                self.weight,
                self.padding_idx,
                self.max_norm,
                self.norm_type,
                self.scale_grad_by_freq,
                self.sparse,
            )
        size = self.weight.shape[0]
        return self._read(input.long().masked_fill((input < 0) | (input >= size), size))

    @checked("SafeEmbedding")
    def _screened(self, input: Tensor) -> Tensor:
        weight: Tensor = self.weight
        size = weight.shape[0]
        caller = Caller(self.name, self.on_bad_index, is_table=True)
        check_index(caller, weight, input)
        if self.sparse or not can_fuse(weight, input):
            if leaves_to_torch(caller, input, size):
                return super().forward(input)
            return self._read(divert(caller, input, size))
        if self.max_norm is not None:
            input = divert(caller, input, size)
            _renormalise(weight.detach(), input, self.max_norm, self.norm_type)
            caller = Caller(self.name, "zero", is_table=True)
        padding = -1 if self.padding_idx is None else self.padding_idx % size
        return lookup(weight, input, Read(caller, 0, True, padding, self.scale_grad_by_freq))

    def _read(self, safe: Tensor) -> Tensor:
        """The rows for ids in which each bad one has become the table's size."""
        weight: Tensor = self.weight
        size = weight.shape[0]
        max_norm = self.max_norm
        padding = self.padding_idx
        if max_norm is not None:
            _renormalise(weight.detach(), safe, float(max_norm), float(self.norm_type))
        bad = safe == size
        if padding is not None:
            padding = padding % size
        if self.scale_grad_by_freq or size == 0:
            weight = with_spare(weight, 0)  # a bad id must not count towards a real row
        else:
            safe = safe.masked_fill(bad, 0 if padding is None else padding)
        found = F.embedding(
            safe, weight, padding, scale_grad_by_freq=self.scale_grad_by_freq, sparse=self.sparse
        )
        return found.masked_fill(bad.unsqueeze(-1), 0)

    def extra_repr(self) -> str:
        policy = "" if self.on_bad_index == "raise" else f", on_bad_index={self.on_bad_index!r}"
        return f"{super().extra_repr()}, name={self.name!r}{policy}"


def _renormalise(weight: Tensor, safe: Tensor, max_norm: float, norm_type: float) -> None:
    """`torch.embedding_renorm_` for the good ids, without learning on the host which they are."""
    size = weight.shape[0]
    safe = safe.reshape(-1)
    if size == 0 or safe.numel() == 0:
        return
    # A bad id repeats the work of a good one. Where there is none, it rewrites a row unchanged.
    lowest = safe.min()
    ids = torch.where(safe == size, lowest, safe).clamp(max=size - 1)
    rows = weight[ids]
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    norm = torch.linalg.vector_norm(wide, norm_type, dim=[1], keepdim=True)
    shrunk = (wide * (max_norm / (norm + 1e-7))).to(rows.dtype)
    weight[ids] = torch.where((norm > max_norm) & (lowest < size), shrunk, rows)
