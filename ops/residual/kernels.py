"""The 3x3 max-pool of stride 2 and padding 1: alone, and behind a convolution of bytes.

A pool keeps one byte for each output, its `winner`: 3 * row + column of the maximum in its window.
As in torch, the first of equal values wins, and a NaN beats all before it.
"""

import triton
import triton.language as tl

from rlbuffers.ops.launch import kernel


@triton.jit
def _contest(
    best: tl.tensor, winner: tl.tensor, value: tl.tensor, number: tl.tensor, is_inside: tl.tensor
) -> tl.tuple:
    wins = is_inside & ((value > best) | (value != value))
    return tl.where(wins, value, best), tl.where(wins, number, winner)


@kernel()
def pool(
    input_ptr: tl.tensor,
    output_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    images: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    out_height: tl.constexpr = (HEIGHT + 1) // 2
    out_width: tl.constexpr = (WIDTH + 1) // 2
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    pixel = place // CHANNELS
    image = pixel // (out_height * out_width)
    top, left = pixel // out_width % out_height * 2 - 1, pixel % out_width * 2 - 1
    is_real = image < images.to(tl.int32)
    corner_ptr = input_ptr + ((image * HEIGHT + top) * WIDTH + left) * CHANNELS + place % CHANNELS
    best = tl.full((TILE,), float("-inf"), tl.float32)
    winner = tl.where(top < 0, 3, 0) + tl.where(left < 0, 1, 0)
    for number in tl.static_range(9):
        row, column = top + number // 3, left + number % 3
        is_inside = is_real & (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH)
        value = tl.load(corner_ptr + (number // 3 * WIDTH + number % 3) * CHANNELS, is_inside)
        best, winner = _contest(best, winner, value.to(tl.float32), number, is_inside)
    tl.store(output_ptr + place, best, is_real)
    tl.store(winner_ptr + place, winner, is_real)


@triton.jit
def _grad_and_winner(
    grad_ptr: tl.tensor, winner_ptr: tl.tensor, offsets: tl.tensor, is_inside: tl.tensor
) -> tl.tuple:
    return tl.load(grad_ptr + offsets, is_inside, 0), tl.load(winner_ptr + offsets, is_inside, 0)


@triton.jit
def _share(window: tl.tuple, number: tl.constexpr) -> tl.tensor:
    """The gradient that a window gives to its pixel of this number."""
    return tl.where(window[1] == number, window[0].to(tl.float32), 0)


@kernel()
def unpool(
    grad_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    output_ptr: tl.tensor,
    images: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """The pool's backward pass. Each 2x2 pixels of its input gather from their four windows."""
    out_height: tl.constexpr = (HEIGHT + 1) // 2
    out_width: tl.constexpr = (WIDTH + 1) // 2
    place = tl.program_id(0) * TILE + tl.arange(0, TILE)
    pixel = place // CHANNELS
    image = pixel // (out_height * out_width)
    row, column = pixel // out_width % out_height, pixel % out_width
    is_real = image < images.to(tl.int32)
    has_right, has_lower = is_real & (column + 1 < out_width), is_real & (row + 1 < out_height)
    own = _grad_and_winner(grad_ptr, winner_ptr, place, is_real)
    right = _grad_and_winner(grad_ptr, winner_ptr, place + CHANNELS, has_right)
    below = place + out_width * CHANNELS
    lower = _grad_and_winner(grad_ptr, winner_ptr, below, has_lower)
    far = _grad_and_winner(grad_ptr, winner_ptr, below + CHANNELS, has_right & has_lower)

    first_ptr = output_ptr + ((image * HEIGHT + 2 * row) * WIDTH + 2 * column) * CHANNELS
    first_ptr += place % CHANNELS
    is_wide, is_tall = is_real & (2 * column + 1 < WIDTH), is_real & (2 * row + 1 < HEIGHT)
    tl.store(first_ptr, _share(own, 4), is_real)
    tl.store(first_ptr + CHANNELS, _share(own, 5) + _share(right, 3), is_wide)
    tl.store(first_ptr + WIDTH * CHANNELS, _share(own, 7) + _share(lower, 1), is_tall)
    corner = _share(own, 8) + _share(right, 6) + _share(lower, 2) + _share(far, 0)
    tl.store(first_ptr + (WIDTH + 1) * CHANNELS, corner, is_wide & is_tall)


# Behind a convolution. The three convolutions in one row of a window read a strip of 3x5 pixels.
# Its bytes, by channel, row and column, are the depth of three products: one for each column.


@triton.jit
def _placing(
    shift: tl.constexpr, IN: tl.constexpr, OUT: tl.constexpr, DEPTH: tl.constexpr
) -> tl.tuple:
    """The offsets [DEPTH, OUT] into a weight [OUT, 3, 3, IN] that begins at the strip's column
    `shift`, and which of them exist."""
    depth = tl.arange(0, DEPTH)[:, None]
    channel, row, column = depth // 15, depth // 5 % 3, depth % 5 - shift
    offsets = (tl.arange(0, OUT) * 9 + row * 3 + column) * IN + channel
    return offsets, (channel < IN) & (column >= 0) & (column < 3)


@triton.jit
def _strip_weights(
    weight_ptr: tl.tensor,
    shift: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tensor:
    offsets, exists = _placing(shift, IN, OUT, DEPTH)
    return tl.load(weight_ptr + offsets, exists, 0)


@triton.jit
def _strip_places(
    image: tl.tensor,
    column: tl.tensor,
    is_real: tl.tensor,
    STRIDES: tl.constexpr,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
    DEPTH: tl.constexpr,
) -> tl.tuple:
    """The offsets [pixels, DEPTH] of the strips of row 0, which of them exist, and their rows."""
    depth = tl.arange(0, DEPTH)[None, :]
    channel, rows = depth // 15, depth // 5 % 3 - 1
    columns = 2 * column[:, None] + depth % 5 - 2
    offsets = image[:, None] * STRIDES[0] + rows * STRIDES[1] + columns * STRIDES[2]
    offsets += channel * STRIDES[3]
    return offsets, is_real[:, None] & (channel < IN) & (columns >= 0) & (columns < WIDTH), rows


@triton.jit
def _strips(
    input_ptr: tl.tensor,
    places: tl.tuple,
    row: tl.tensor,
    like_ptr: tl.tensor,
    STRIDES: tl.constexpr,
    HEIGHT: tl.constexpr,
) -> tl.tensor:
    offsets, exists, rows = places
    is_inside = exists & (row + rows >= 0) & (row + rows < HEIGHT)
    strips = tl.load(input_ptr + row * STRIDES[1] + offsets, is_inside, 0)
    return strips.to(tl.float32).to(like_ptr.dtype.element_ty)


@triton.jit
def _best_in_row(
    strips: tl.tensor,
    weights: tl.tuple,
    bias: tl.tensor,
    column: tl.tensor,
    SCALE: tl.constexpr,
    WIDTH: tl.constexpr,
) -> tl.tuple:
    best = tl.full((strips.shape[0], bias.shape[0]), float("-inf"), tl.float32)
    winner = tl.broadcast_to(tl.where(column == 0, 1, 0)[:, None], best.shape)
    for shift in tl.static_range(3):
        value = tl.dot(strips, weights[shift]) * SCALE + bias
        is_inside = (2 * column + shift >= 1) & (2 * column + shift <= WIDTH)
        # Rounded first, so that sums which differ only by their order are ties.
        value = value.to(strips.dtype).to(tl.float32)
        best, winner = _contest(best, winner, value, shift, is_inside[:, None])
    return best, winner


@kernel(unaligned=["input_ptr"])
def convolve_and_pool(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    output_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    images: tl.int64,
    band_rows: tl.int64,
    STRIDES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    DEPTH: tl.constexpr,
    PIXELS: tl.constexpr,
    SCALE: tl.constexpr,
) -> None:
    """output = pool(conv(input * SCALE) + bias). A program takes `PIXELS` columns down a band."""
    out_height: tl.constexpr = (HEIGHT + 1) // 2
    out_width: tl.constexpr = (WIDTH + 1) // 2
    rows = band_rows.to(tl.int32)
    bands = tl.cdiv(out_height, rows)
    top = tl.program_id(0) % bands * rows
    place = tl.program_id(0) // bands * PIXELS + tl.arange(0, PIXELS)
    image, column = place // out_width, place % out_width
    is_real = image < images.to(tl.int32)
    places = _strip_places(image, column, is_real, STRIDES, WIDTH, IN, DEPTH)
    targets = (image * out_height * out_width + column)[:, None] * OUT + tl.arange(0, OUT)
    weights = (
        _strip_weights(weight_ptr, 0, IN, OUT, DEPTH),
        _strip_weights(weight_ptr, 1, IN, OUT, DEPTH),
        _strip_weights(weight_ptr, 2, IN, OUT, DEPTH),
    )
    bias = tl.load(bias_ptr + tl.arange(0, OUT)).to(tl.float32)

    # The lowest row of one window is the highest of the next.
    strips = _strips(input_ptr, places, 2 * top - 1, weight_ptr, STRIDES, HEIGHT)
    edge, edge_winner = _best_in_row(strips, weights, bias, column, SCALE, WIDTH)
    edge = tl.where(top == 0, float("-inf"), edge)
    edge_winner = tl.where(top == 0, 4, edge_winner)
    for row in tl.range(top, tl.minimum(top + rows, out_height), num_stages=1):
        strips = _strips(input_ptr, places, 2 * row, weight_ptr, STRIDES, HEIGHT)
        value, number = _best_in_row(strips, weights, bias, column, SCALE, WIDTH)
        best, winner = _contest(edge, edge_winner, value, 3 + number, True)
        strips = _strips(input_ptr, places, 2 * row + 1, weight_ptr, STRIDES, HEIGHT)
        edge, edge_winner = _best_in_row(strips, weights, bias, column, SCALE, WIDTH)
        best, winner = _contest(best, winner, edge, 6 + edge_winner, 2 * row + 1 < HEIGHT)
        offsets = row * (out_width * OUT) + targets
        tl.store(output_ptr + offsets, best, is_real[:, None])
        tl.store(winner_ptr + offsets, winner, is_real[:, None])


@kernel(unaligned=["input_ptr"])
def gradients_of_pooled(
    input_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    winner_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    images: tl.int64,
    band_rows: tl.int64,
    STRIDES: tl.constexpr,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    DEPTH: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """The gradients of `convolve_and_pool`, in three rows of `parts` for each program: one for each
    placing of the weight in a strip. A row has the weight's and then the bias's."""
    out_height: tl.constexpr = (HEIGHT + 1) // 2
    out_width: tl.constexpr = (WIDTH + 1) // 2
    rows = band_rows.to(tl.int32)
    bands = tl.cdiv(out_height, rows)
    top = tl.program_id(0) % bands * rows
    place = tl.program_id(0) // bands * PIXELS + tl.arange(0, PIXELS)
    image, column = place // out_width, place % out_width
    is_real = image < images.to(tl.int32)
    places = _strip_places(image, column, is_real, STRIDES, WIDTH, IN, DEPTH)
    sources = (image * out_height * out_width + column)[:, None] * OUT + tl.arange(0, OUT)
    dtype: tl.constexpr = grad_ptr.dtype.element_ty

    left = tl.zeros((DEPTH, OUT), tl.float32)
    middle = tl.zeros((DEPTH, OUT), tl.float32)
    right = tl.zeros((DEPTH, OUT), tl.float32)
    sums = tl.zeros((PIXELS, OUT), tl.float32)
    for row in tl.range(top, tl.minimum(top + rows, out_height), num_stages=1):
        offsets = row * (out_width * OUT) + sources
        own = _grad_and_winner(grad_ptr, winner_ptr, offsets, is_real[:, None])
        has_lower = is_real[:, None] & (row + 1 < out_height)
        lower = _grad_and_winner(grad_ptr, winner_ptr, offsets + out_width * OUT, has_lower)
        sums += own[0]
        strips = _strips(input_ptr, places, 2 * row, grad_ptr, STRIDES, HEIGHT).T
        left = tl.dot(strips, _share(own, 3).to(dtype), left)
        middle = tl.dot(strips, _share(own, 4).to(dtype), middle)
        right = tl.dot(strips, _share(own, 5).to(dtype), right)
        strips = _strips(input_ptr, places, 2 * row + 1, grad_ptr, STRIDES, HEIGHT).T
        left = tl.dot(strips, (_share(own, 6) + _share(lower, 0)).to(dtype), left)
        middle = tl.dot(strips, (_share(own, 7) + _share(lower, 1)).to(dtype), middle)
        right = tl.dot(strips, (_share(own, 8) + _share(lower, 2)).to(dtype), right)

    totals = (left, middle, right)
    for shift in tl.static_range(3):
        part_ptr = parts_ptr + (3 * tl.program_id(0) + shift) * (9 * IN + 1) * OUT
        places_of_weight, exists = _placing(shift, IN, OUT, DEPTH)
        tl.store(part_ptr + places_of_weight, totals[shift], exists)
        tl.store(
            part_ptr + 9 * IN * OUT + tl.arange(0, OUT), tl.sum(sums, 0) if shift == 0 else 0.0
        )
