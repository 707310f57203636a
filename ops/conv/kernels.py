"""The work around cuDNN's kernels, fused: casts, layouts, space-to-depth, ReLU and bias gradients.

At small batches a convolution costs little more than a launch, so each of these saves as much as a
better plan would.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rlbuffers.ops.conv.geometry import Fold, allocate

_TILE = 2048
_SUM_ROWS, _SUM_COLUMNS = 256, 8
# Enough programs to fill a large GPU, and few enough that adding up their sums is quick.
_MOST_PARTS = 1024


@triton.jit(do_not_specialize=["pixels", "tiles", "part_rows", "part_columns"])
def _fold_kernel(
    plain_ptr: tl.tensor,
    folded_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    total_ptr: tl.tensor,
    scale: tl.tensor,
    pixels: tl.tensor,
    tiles: tl.tensor,
    part_rows: tl.tensor,
    part_columns: tl.tensor,
    image_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    DEPTH: tl.constexpr,
    FOLDED_HEIGHT: tl.constexpr,
    FOLDED_WIDTH: tl.constexpr,
    BLOCK_HEIGHT: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    TOP: tl.constexpr,
    LEFT: tl.constexpr,
    UNFOLD: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
    SUM_ROWS: tl.constexpr,
    SUM_COLUMNS: tl.constexpr,
) -> None:
    """folded = space_to_depth(plain) * scale, or the reverse with UNFOLD; total = parts.sum(0).

    The first `tiles` programs each move a tile of [pixels, depth]. The others add up `parts`.
    """
    program = tl.program_id(0)
    if program < tiles:
        across: tl.constexpr = (DEPTH + COLUMNS - 1) // COLUMNS
        pixel = program // across * ROWS + tl.arange(0, ROWS)
        depth = program % across * COLUMNS + tl.arange(0, COLUMNS)
        image = pixel // (FOLDED_HEIGHT * FOLDED_WIDTH)
        top = pixel // FOLDED_WIDTH % FOLDED_HEIGHT * BLOCK_HEIGHT - TOP
        left = pixel % FOLDED_WIDTH * BLOCK_WIDTH - LEFT
        channel = depth // (BLOCK_HEIGHT * BLOCK_WIDTH)
        down = depth // BLOCK_WIDTH % BLOCK_HEIGHT
        right = depth % BLOCK_WIDTH
        corner = image.to(tl.int64) * image_stride + top.to(tl.int64) * row_stride
        corner += left.to(tl.int64) * column_stride
        within = channel.to(tl.int64) * channel_stride
        if BLOCK_HEIGHT * BLOCK_WIDTH > 1:
            within += down.to(tl.int64) * row_stride + right.to(tl.int64) * column_stride
        in_folded = (pixel < pixels)[:, None] & (depth < DEPTH)[None, :]
        in_plain = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
        if TOP > 0 or FOLDED_HEIGHT * BLOCK_HEIGHT > HEIGHT:
            row = top[:, None] + down[None, :]
            in_plain &= (row >= 0) & (row < HEIGHT)
        if LEFT > 0 or FOLDED_WIDTH * BLOCK_WIDTH > WIDTH:
            column = left[:, None] + right[None, :]
            in_plain &= (column >= 0) & (column < WIDTH)
        plain_at = plain_ptr + corner[:, None] + within[None, :]
        folded_at = folded_ptr + pixel.to(tl.int64)[:, None] * DEPTH + depth[None, :]
        if UNFOLD:
            value = tl.load(folded_at, mask=in_folded).to(tl.float32)
            tl.store(plain_at, value * scale, mask=in_plain)
        else:
            value = tl.load(plain_at, mask=in_plain, other=0).to(tl.float32)
            tl.store(folded_at, value * scale, mask=in_folded)
    elif parts_ptr is not None:
        entry = (program - tiles) * SUM_COLUMNS + tl.arange(0, SUM_COLUMNS)
        sums = tl.zeros((SUM_ROWS, SUM_COLUMNS), tl.float32)
        start = 0
        while start < part_rows:
            part = start + tl.arange(0, SUM_ROWS)
            held = (part < part_rows)[:, None] & (entry < part_columns)[None, :]
            at = parts_ptr + part[:, None] * part_columns + entry[None, :]
            sums += tl.load(at, mask=held, other=0).to(tl.float32)
            start += SUM_ROWS
        tl.store(total_ptr + entry, tl.sum(sums, axis=0), mask=entry < part_columns)


@triton.jit
def _offsets(
    pixel: tl.tensor,
    channel: tl.tensor,
    image_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tensor:
    start = (pixel // (HEIGHT * WIDTH)).to(tl.int64) * image_stride
    start += (pixel // WIDTH % HEIGHT).to(tl.int64) * row_stride
    start += (pixel % WIDTH).to(tl.int64) * column_stride
    return start[:, None] + (channel.to(tl.int64) * channel_stride)[None, :]


@triton.jit(do_not_specialize=["pixels"])
def _gate_kernel(
    grad_ptr: tl.tensor,
    output_ptr: tl.tensor,
    gated_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    pixels: tl.tensor,
    image_stride: tl.tensor,
    channel_stride: tl.tensor,
    row_stride: tl.tensor,
    column_stride: tl.tensor,
    CHANNELS: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    ROWS: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """gated = where(output > 0, grad, 0), and parts[program] = the sum of its pixels."""
    channel = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    sums = tl.zeros((ROWS, COLUMNS), tl.float32)
    start = tl.program_id(0) * ROWS
    while start < pixels:
        pixel = start + tl.arange(0, ROWS)
        inside = (pixel < pixels)[:, None] & (channel < CHANNELS)[None, :]
        dense = pixel.to(tl.int64)[:, None] * CHANNELS + channel[None, :]
        strided = _offsets(
            pixel, channel, image_stride, channel_stride, row_stride, column_stride, HEIGHT, WIDTH
        )
        value = tl.load(grad_ptr + strided, mask=inside, other=0).to(tl.float32)
        if output_ptr is not None:
            active = tl.load(output_ptr + dense, mask=inside, other=0).to(tl.float32)
            value = tl.where(active <= 0, 0.0, value)
        if gated_ptr is not None:
            tl.store(gated_ptr + dense, value, mask=inside)
        sums += value
        start += tl.num_programs(0) * ROWS
    if parts_ptr is not None:
        at = parts_ptr + tl.program_id(0) * CHANNELS + channel
        tl.store(at, tl.sum(sums, axis=0), mask=channel < CHANNELS)


def is_packed(tensor: Tensor, dtype: torch.dtype) -> bool:
    """Whether cuDNN can read `tensor` as it is."""
    return (
        tensor.dtype == dtype
        and tensor.is_contiguous(memory_format=torch.channels_last)
        and tensor.data_ptr() % 16 == 0
    )


def move(
    plain: Tensor,
    folded: Tensor,
    fold: Fold,
    scale: float,
    *,
    unfold: bool = False,
    parts: Tensor | None = None,
    total: Tensor | None = None,
) -> None:
    """Writes `plain * scale` into the dense channels-last `folded`, or the other way round.

    The same launch adds up the rows of the contiguous `parts` into `total`. That casts a bias on
    the way in, and finishes its gradient on the way out.
    """
    images, depth, height, width = fold.folded
    pixels = images * height * width
    rows, columns = _tile(depth)
    tiles = -(-pixels // rows) * -(-depth // columns)
    part_rows = part_columns = 0
    if parts is not None and total is not None:
        part_columns = total.numel()
        part_rows = parts.numel() // part_columns
    image_stride, channel_stride, row_stride, column_stride = plain.stride()
    _, channels, plain_height, plain_width = fold.plain
    _fold_kernel[(tiles + -(-part_columns // _SUM_COLUMNS),)](
        plain_ptr=plain,
        folded_ptr=folded,
        parts_ptr=parts,
        total_ptr=total,
        scale=scale,
        pixels=pixels,
        tiles=tiles,
        part_rows=part_rows,
        part_columns=part_columns,
        image_stride=image_stride,
        channel_stride=channel_stride,
        row_stride=row_stride,
        column_stride=column_stride,
        CHANNELS=channels,
        HEIGHT=plain_height,
        WIDTH=plain_width,
        DEPTH=depth,
        FOLDED_HEIGHT=height,
        FOLDED_WIDTH=width,
        BLOCK_HEIGHT=fold.block[0],
        BLOCK_WIDTH=fold.block[1],
        TOP=fold.shift[0],
        LEFT=fold.shift[1],
        UNFOLD=unfold,
        ROWS=rows,
        COLUMNS=columns,
        SUM_ROWS=_SUM_ROWS,
        SUM_COLUMNS=_SUM_COLUMNS,
    )


def gate(grad: Tensor, output: Tensor | None, *, sums: bool) -> tuple[Tensor, Tensor | None]:
    """`grad` ready for cuDNN, and zero where the dense channels-last `output` of a ReLU is.

    With `sums`, also float32 [parts, channels], whose rows add up to the bias gradient.
    """
    images, channels, height, width = grad.shape
    pixels = images * height * width
    rows, columns = _tile(channels)
    across = -(-channels // columns)
    programs = min(-(-pixels // rows), max(_MOST_PARTS // across, 1))
    gated = None
    if output is not None or not is_packed(grad, grad.dtype):
        gated = allocate((images, channels, height, width), grad.dtype, grad.device)
    parts = grad.new_empty((programs, channels), dtype=torch.float32) if sums else None
    if gated is not None or sums:
        _gate_kernel[(programs, across)](
            grad,
            output,
            gated,
            parts,
            pixels,
            *grad.stride(),
            CHANNELS=channels,
            HEIGHT=height,
            WIDTH=width,
            ROWS=rows,
            COLUMNS=columns,
        )
    return grad if gated is None else gated, parts


def _tile(depth: int) -> tuple[int, int]:
    columns = min(1 << (depth - 1).bit_length(), 128)
    return _TILE // columns, columns
