import pytest
import torch
import torch.nn.functional as F

from rlbuffers import capture
from rlbuffers.ops import random_shift


def crops_of(image, pad):
    """Every window of an image [C, H, W] whose edges are repeated, [windows, C, H, W]."""
    padded = F.pad(image.float(), [pad] * 4, "replicate")
    windows = padded.unfold(1, image.shape[1], 1).unfold(2, image.shape[2], 1)
    return windows.flatten(1, 2).transpose(0, 1)


def test_the_edge_is_repeated_into_the_gap(monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor([[[1]], [[-1]]]))
    image = torch.tensor([[[1, 2, 3], [4, 5, 6]]])
    assert random_shift(image, 1).tolist() == [[[4, 4, 5], [4, 4, 5]]]


def test_each_image_gets_one_of_all_windows_with_equal_odds(device):
    torch.manual_seed(0)
    image = torch.arange(2 * 6 * 7, device=device).view(2, 6, 7)
    shifted = random_shift(image.expand(5000, -1, -1, -1), 2, channels_last=False)
    matches = (shifted[:, None] == crops_of(image, 2)).flatten(2).all(2)
    assert matches.sum(1).eq(1).all()
    assert matches.sum(0).tolist() == pytest.approx([200] * 25, abs=60)


@pytest.mark.parametrize("dtype", ["uint8", "uint16", "bool", "float8_e5m2", "bfloat16", "float64"])
def test_every_dtype_and_layout_gives_the_same_pixels(device, dtype):
    dtype = getattr(torch, dtype)
    images = torch.randint(0, 4, (5, 6, 25, 24), device=device)

    def shifted(given, **options):
        torch.manual_seed(0)
        result = random_shift(given.to(dtype), 3, **options)
        assert (result.shape, result.dtype) == (given.shape, dtype)
        return result.float()

    expected = shifted(images)
    assert not torch.equal(expected, images.to(dtype).float())
    in_memory = shifted(images.contiguous(memory_format=torch.channels_last))
    assert in_memory.is_contiguous(memory_format=torch.channels_last)
    stacks = images.unflatten(1, (2, 3))
    others = [
        in_memory,
        shifted(images.mT.contiguous().mT),
        shifted(images.movedim(1, -1).contiguous()).movedim(-1, 1),
        shifted(stacks).flatten(1, 2),
        shifted(stacks.movedim(2, -1)).movedim(-1, 2).flatten(1, 2),
    ]
    assert all(torch.equal(other, expected) for other in others)
    assert torch.equal(shifted(images[:, 0]), expected[:, 0])
    deep = shifted(images.repeat(1, 5, 1, 1), channels_last=False)  # more channels than columns
    assert torch.equal(deep[:, :6], expected)


def test_gradients_go_back_to_the_pixels_that_were_read(monkeypatch):
    monkeypatch.setattr(torch, "randint", lambda *_, device: torch.tensor([[[0]], [[1]]]))
    image = torch.zeros(1, 1, 3, requires_grad=True)
    random_shift(image, 1).sum().backward()
    assert image.grad.tolist() == [[[0, 1, 2]]]


def test_no_pad_and_no_images_change_nothing():
    images = torch.rand(2, 3, 12, 12)
    assert torch.equal(random_shift(images, 0), images)
    assert random_shift(images[:0], 2).shape == (0, 3, 12, 12)


def test_each_captured_call_draws_what_the_plain_one_does(device):
    images = torch.rand(4, 2, 8, 8, device=device)
    captured = capture(lambda: random_shift(images, 2), device=device)
    results = []
    for function in (captured, lambda: random_shift(images, 2)):
        torch.manual_seed(0)
        results.append(torch.stack([function() for _ in range(8)]))
    assert captured.captured
    assert torch.equal(*results)


@pytest.mark.parametrize(
    ("shape", "pad", "options", "cause"),
    [
        ((8, 8), 1, {}, r"\[B, ..., H, W\], but have the shape \(8, 8\)"),
        ((2, 8, 8), 1, {"channels_last": True}, "H, W, C"),
        ((2, 64, 8, 8), 1, {}, "Pass channels_last"),
        ((2, 8, 8, 64), 1, {}, "Pass channels_last"),
        ((2, 32, 16, 8), 1, {}, "Pass channels_last"),
        ((2, 8, 8), -1, {}, "pad must be"),
        ((2, 8, 8), 1.5, {}, "pad must be"),
    ],
)
def test_bad_input_is_refused(shape, pad, options, cause):
    with pytest.raises(ValueError, match=cause):
        random_shift(torch.zeros(shape), pad, **options)
