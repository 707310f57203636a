import gc

import numpy as np
import pytest
import torch

from rlbuffers.ops import view_bytes

SIXTEEN = bytes.fromhex("003c0040004200440000a0400000c040")


def sixteen(device):
    return torch.tensor(list(SIXTEEN), dtype=torch.uint8).to(device)


def test_one_block_holds_two_types(device):
    block = sixteen(device)
    a = view_bytes(block, torch.float16, (4,))
    b = view_bytes(block, torch.float32, (2,), offset=8)
    assert (a.tolist(), b.tolist()) == ([1, 2, 3, 4], [5, 6])
    assert (a.data_ptr(), b.data_ptr()) == (block.data_ptr(), block.data_ptr() + 8)
    block[8:12] = 0
    assert b.tolist() == [0, 6]


def test_a_view_keeps_a_temporary_alive(device):
    view = view_bytes(sixteen(device), torch.float32, (2,), offset=8)
    gc.collect()
    others = [torch.full((16,), 255, dtype=torch.uint8, device=device) for _ in range(64)]
    assert view.tolist() == [5, 6]
    assert others[-1].sum() == 16 * 255


def test_scalars_and_empty_views(device):
    assert view_bytes(sixteen(device), torch.float32, (), offset=12).item() == 6
    assert view_bytes(sixteen(device), torch.float32, (0, 3), offset=16).shape == (0, 3)


def test_a_block_at_an_odd_address_is_refused(device):
    with pytest.raises(ValueError, match="not aligned to the 4 bytes"):
        view_bytes(sixteen(device)[1:], torch.float32, (2,))
    assert sixteen(device).sum().item() == sum(SIXTEEN)


def test_it_is_the_address_that_counts_and_not_the_offset():
    memory = np.frombuffer(bytearray(bytes(4) + SIXTEEN), np.uint8)
    odd = torch.from_numpy(memory[1:])
    assert odd.storage_offset() == 0
    with pytest.raises(ValueError, match="not aligned"):
        view_bytes(odd, torch.float32, (2,))
    view = view_bytes(odd, torch.float32, (2,), offset=11)
    assert (view.tolist(), view.data_ptr()) == ([5, 6], odd.data_ptr() + 11)


@pytest.mark.parametrize(
    ("shape", "offset", "message"),
    [
        ((5,), 0, "needs bytes 0 to 20, but the block has 16"),
        ((1,), 16, "needs bytes 16 to 20"),
        ((1,), -4, "needs bytes -4 to 0"),
        ((-1,), 0, "negative size"),
        ((1.5,), 0, "sequence of integers"),
    ],
)
def test_a_wrong_range_is_refused(shape, offset, message):
    with pytest.raises(ValueError, match=message):
        view_bytes(sixteen("cpu"), torch.float32, shape, offset)


@pytest.mark.parametrize(
    "block", [torch.zeros(4), sixteen("cpu").view(4, 4), sixteen("cpu")[::2], b""]
)
def test_a_block_is_contiguous_bytes(block):
    with pytest.raises(ValueError, match="1-D uint8"):
        view_bytes(block, torch.uint8, (1,))


def test_compiled_views_see_writes_to_their_block(device):
    def read_write_read(block, other):
        view = view_bytes(block, torch.float32, (2,), offset=8)
        before = view * 2
        block.copy_(other)
        middle = view + view_bytes(block, torch.float16, (2,)).float()
        block[8:12] = 0
        view_bytes(block, torch.float16, (4,)).mul_(2)
        return before, middle, view + 1

    other = torch.tensor([7.0, 8.0, 9.0, 10.0], device=device).view(torch.uint8)
    blocks = sixteen(device), sixteen(device)
    compiled = torch.compile(read_write_read, fullgraph=True)
    got, right = compiled(blocks[0], other), read_write_read(blocks[1], other)
    assert [part.tolist() for part in got] == [part.tolist() for part in right]
    assert torch.equal(*blocks)


def test_compiled_code_checks_the_address():
    odd = torch.from_numpy(np.zeros(17, np.uint8)[1:])
    compiled = torch.compile(
        lambda block: view_bytes(block, torch.float32, (2,)) + 1, fullgraph=True
    )
    with pytest.raises(ValueError, match="not aligned"):
        compiled(odd)


@pytest.mark.gpu
def test_a_captured_view_reads_what_the_block_holds_at_the_replay():
    block, graph = torch.zeros(16, dtype=torch.uint8, device="cuda"), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        doubled = view_bytes(block, torch.float32, (2,), offset=8) * 2
    block.copy_(sixteen("cuda"))
    graph.replay()
    assert doubled.tolist() == [10, 12]
