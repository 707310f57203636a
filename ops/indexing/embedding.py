"""An embedding table that names itself when it gets an id that it does not hold."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rlbuffers.ops.debug import checked
from rlbuffers.ops.indexing.errors import Caller, OnBadIndex, check_policy
from rlbuffers.ops.indexing.lookup import Read, can_fuse, lookup
from rlbuffers.ops.indexing.screening import check_index, divert, known_good, with_spare


class SafeEmbedding(nn.Embedding):
    """`nn.Embedding`, in which a bad id reads as zeros, gets no gradient, and is reported.

    `name` appears in the `BadIndexError`. `on_bad_index` is "raise", "warn" or "zero" (no report).
    """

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

    @checked("SafeEmbedding")
    def forward(self, input: Tensor) -> Tensor:
        """Ids of any shape to [*shape, embedding_dim]."""
        weight: Tensor = self.weight
        size = weight.shape[0]
        caller = Caller(self.name, self.on_bad_index, is_table=True)
        check_index(caller, weight, input)
        if known_good(input, size):
            return super().forward(input)
        if self.max_norm is not None and size and input.numel():
            input = divert(caller, input, size)
            _renormalise(weight.detach(), input.view(-1), self.max_norm, self.norm_type)
            caller = Caller(self.name, "zero", is_table=True)
        padding = None if self.padding_idx is None else self.padding_idx % size
        if can_fuse(weight, input) and not self.sparse:
            read = Read(
                caller, 0, True, -1 if padding is None else padding, self.scale_grad_by_freq
            )
            return lookup(weight, input, read)
        safe = divert(caller, input, size)
        bad = safe == size
        if self.scale_grad_by_freq or not size:
            weight = with_spare(weight, 0)  # a bad id must not count towards a real row
        else:
            safe = safe.masked_fill(bad, padding or 0)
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
    # A bad id repeats the work of a good one. Where there is none, it rewrites a row unchanged.
    lowest = safe.min()
    ids = torch.where(safe == size, lowest, safe).clamp(max=size - 1)
    rows = weight[ids]
    wide = rows.to(torch.promote_types(rows.dtype, torch.float32))
    norm = torch.linalg.vector_norm(wide, norm_type, dim=1, keepdim=True)
    shrunk = (wide * (max_norm / (norm + 1e-7))).to(rows.dtype)
    weight[ids] = torch.where((norm > max_norm) & (lowest < size), shrunk, rows)
