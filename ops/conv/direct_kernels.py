"""A 3x3 convolution of stride 1 and at most 64 channels. Images are [N, H, W, C].

Such a convolution is bound by memory, and so are a ReLU, a bias and a sum after it, each of which
would take another pass. These kernels do all that on the way:

    output = where(gate <= 0, 0, relu(conv(input) + bias)) + residual

A pointer that is None leaves its part out. The weight is [OUT, 3, 3, IN]. With TRANSPOSED it is
[IN, 3, 3, OUT] and is turned by 180 degrees, which makes the gradient of a convolution's input.
"""

import triton
import triton.language as tl

from rlbuffers.ops.launch import kernel


@triton.jit
def _tap(
    weight_ptr: tl.tensor,
    number: tl.tensor,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tensor:
    """The [IN, OUT] of the filter's tap 3 * row + column."""
    ins, outs = tl.arange(0, IN)[:, None], tl.arange(0, OUT)[None, :]
    offsets = (ins * 9 + 8 - number) * OUT + outs if TRANSPOSED else (outs * 9 + number) * IN + ins
    return tl.load(weight_ptr + offsets)


@triton.jit
def _three_pixels(
    first_ptr: tl.tensor,
    column: tl.tensor,
    is_real: tl.tensor,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
) -> tl.tuple:
    """The tiles [pixels, IN] at `column` and the next two, with zeros outside the image."""
    left = tl.load(first_ptr, (is_real & (column >= 0) & (column < WIDTH))[:, None], 0)
    middle = tl.load(first_ptr + IN, (is_real & (column >= -1) & (column < WIDTH - 1))[:, None], 0)
    right = tl.load(first_ptr + 2 * IN, (is_real & (column < WIDTH - 2))[:, None], 0)
    return left, middle, right


@triton.jit
def _finish(
    sums: tl.tensor,
    bias: tl.tensor,
    gate_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    output_ptr: tl.tensor,
    offsets: tl.tensor,
    is_real: tl.tensor,
    RELU: tl.constexpr,
) -> None:
    output = (sums + bias).to(output_ptr.dtype.element_ty)
    if RELU:
        output = tl.where(output < 0, 0, output)  # a NaN passes, as in torch
    if gate_ptr is not None:
        output = tl.where(tl.load(gate_ptr + offsets, is_real) <= 0, 0, output)
    if residual_ptr is not None:
        output += tl.load(residual_ptr + offsets, is_real)
    tl.store(output_ptr + offsets, output, is_real)


@kernel()
def convolve_by_tap(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    output_ptr: tl.tensor,
    images: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAD: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RELU: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A program makes `PIXELS` of the output, with one product for each tap."""
    out_height: tl.constexpr = HEIGHT + 2 * PAD - 2
    out_width: tl.constexpr = WIDTH + 2 * PAD - 2
    place = tl.program_id(0) * PIXELS + tl.arange(0, PIXELS)
    image = place // (out_height * out_width)
    top, left = place // out_width % out_height - PAD, place % out_width - PAD
    is_real = image < images.to(tl.int32)
    corner_ptr = (
        input_ptr + ((image * HEIGHT + top) * WIDTH + left)[:, None] * IN + tl.arange(0, IN)
    )
    sums = tl.zeros((PIXELS, OUT), tl.float32)
    for tap in tl.range(9, num_stages=3):
        row, column = top + tap // 3, left + tap % 3
        is_inside = is_real & (row >= 0) & (row < HEIGHT) & (column >= 0) & (column < WIDTH)
        pixels = tl.load(corner_ptr + (tap // 3 * WIDTH + tap % 3) * IN, is_inside[:, None], 0)
        sums = tl.dot(pixels, _tap(weight_ptr, tap, IN, OUT, TRANSPOSED), sums)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + tl.arange(0, OUT)).to(tl.float32)
    offsets = place[:, None] * OUT + tl.arange(0, OUT)
    _finish(sums, bias, gate_ptr, residual_ptr, output_ptr, offsets, is_real[:, None], RELU)


@triton.jit
def _row_of_taps(
    weight_ptr: tl.tensor,
    row: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    TRANSPOSED: tl.constexpr,
) -> tl.tuple:
    left = _tap(weight_ptr, 3 * row, IN, OUT, TRANSPOSED)
    middle = _tap(weight_ptr, 3 * row + 1, IN, OUT, TRANSPOSED)
    return left, middle, _tap(weight_ptr, 3 * row + 2, IN, OUT, TRANSPOSED)


@triton.jit
def _add_products(sums: tl.tensor, pixels: tl.tuple, taps: tl.tuple) -> tl.tensor:
    for column in tl.static_range(3):
        sums = tl.dot(pixels[column], taps[column], sums)
    return sums


@kernel()
def convolve_by_row(
    input_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    gate_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    output_ptr: tl.tensor,
    images: tl.int64,
    band_rows: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAD: tl.constexpr,
    TRANSPOSED: tl.constexpr,
    RELU: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """A program takes `PIXELS` columns of the batch down a band of rows.

    Each row of the input adds to three of the output, whose sums stay in registers. So a pixel is
    read three times, and not nine.
    """
    out_height: tl.constexpr = HEIGHT + 2 * PAD - 2
    out_width: tl.constexpr = WIDTH + 2 * PAD - 2
    rows = band_rows.to(tl.int32)
    bands = tl.cdiv(out_height, rows)
    top = tl.program_id(0) % bands * rows
    place = tl.program_id(0) // bands * PIXELS + tl.arange(0, PIXELS)
    image, column = place // out_width, place % out_width
    is_real = image < images.to(tl.int32)
    sources = (image * HEIGHT * WIDTH + column - PAD)[:, None] * IN + tl.arange(0, IN)
    targets = (image * out_height * out_width + column)[:, None] * OUT + tl.arange(0, OUT)

    upper_taps = _row_of_taps(weight_ptr, 0, IN, OUT, TRANSPOSED)
    middle_taps = _row_of_taps(weight_ptr, 1, IN, OUT, TRANSPOSED)
    lower_taps = _row_of_taps(weight_ptr, 2, IN, OUT, TRANSPOSED)
    bias = 0.0 if bias_ptr is None else tl.load(bias_ptr + tl.arange(0, OUT)).to(tl.float32)
    with_one_row = tl.zeros((PIXELS, OUT), tl.float32)
    with_two_rows = tl.zeros((PIXELS, OUT), tl.float32)
    for step in tl.range(rows + 2, num_stages=3):
        row = top - PAD + step
        is_inside = is_real & (row >= 0) & (row < HEIGHT)
        first_ptr = input_ptr + row * (WIDTH * IN) + sources
        pixels = _three_pixels(first_ptr, column - PAD, is_inside, WIDTH, IN)
        sums = _add_products(with_two_rows, pixels, lower_taps)
        with_two_rows = _add_products(with_one_row, pixels, middle_taps)
        with_one_row = _add_products(tl.zeros((PIXELS, OUT), tl.float32), pixels, upper_taps)

        out_row = top + step - 2
        is_whole = (is_real & (step >= 2) & (out_row < out_height))[:, None]
        offsets = out_row * (out_width * OUT) + targets
        _finish(sums, bias, gate_ptr, residual_ptr, output_ptr, offsets, is_whole, RELU)


@kernel()
def parameter_gradients(
    input_ptr: tl.tensor,
    grad_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    images: tl.int64,
    share: tl.int64,
    HEIGHT: tl.constexpr,
    WIDTH: tl.constexpr,
    IN: tl.constexpr,
    OUT: tl.constexpr,
    PAD: tl.constexpr,
    TAP_ROWS: tl.constexpr,
    PIXELS: tl.constexpr,
) -> None:
    """weight[:, r, c] = grad[y, x].T @ input[y + r, x + c], and bias = grad.sum(), over the pixels.

    Each row of `parts` gets both, flat, for a `share` of the pixels. A program takes one of the
    filter's rows, or with TAP_ROWS = 4 all three, and a fourth of zeros to make a power of two.
    """
    out_height: tl.constexpr = HEIGHT + 2 * PAD - 2
    out_width: tl.constexpr = WIDTH + 2 * PAD - 2
    groups: tl.constexpr = 3 if TAP_ROWS == 1 else 1
    part = tl.program_id(0) // groups
    wide = tl.arange(0, TAP_ROWS * OUT)
    tap_row, channel = tl.program_id(0) % groups + wide // OUT, wide % OUT

    left = tl.zeros((TAP_ROWS * OUT, IN), tl.float32)
    middle = tl.zeros((TAP_ROWS * OUT, IN), tl.float32)
    right = tl.zeros((TAP_ROWS * OUT, IN), tl.float32)
    sums = tl.zeros((TAP_ROWS * OUT, 16), tl.float32)
    ones = tl.full((PIXELS, 16), 1, tl.float32).to(grad_ptr.dtype.element_ty)
    first = part * share.to(tl.int32)
    for start in tl.range(first, first + share.to(tl.int32), PIXELS, num_stages=3):
        place = start + tl.arange(0, PIXELS)
        line, column = place // out_width, place % out_width  # a line is a row of the input
        image = line // HEIGHT
        is_real = image < images.to(tl.int32)
        first_ptr = input_ptr + (line * WIDTH + column - PAD)[:, None] * IN + tl.arange(0, IN)
        pixels = _three_pixels(first_ptr, column - PAD, is_real, WIDTH, IN)
        rows = (line % HEIGHT + PAD)[:, None] - tap_row
        is_inside = is_real[:, None] & (tap_row < 3) & (rows >= 0) & (rows < out_height)
        out_places = (image[:, None] * out_height + rows) * out_width + column[:, None]
        grad = tl.load(grad_ptr + out_places * OUT + channel, is_inside, 0).T
        left = tl.dot(grad, pixels[0], left)
        middle = tl.dot(grad, pixels[1], middle)
        right = tl.dot(grad, pixels[2], right)
        sums = tl.dot(grad, ones, sums)

    part_ptr = parts_ptr + part * (9 * IN + 1) * OUT
    left_ptr = part_ptr + (channel * 9 + tap_row * 3)[:, None] * IN + tl.arange(0, IN)
    tl.store(left_ptr, left, tap_row[:, None] < 3)
    tl.store(left_ptr + IN, middle, tap_row[:, None] < 3)
    tl.store(left_ptr + 2 * IN, right, tap_row[:, None] < 3)
    # The tap row that equals the padding meets each row of the gradient once.
    tl.store(part_ptr + 9 * IN * OUT + channel, tl.sum(sums, 1) / 16, tap_row == PAD)
