import collections
import dataclasses
import gc
import pickle
import types
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

from rlbuffers import Arena, Field, transfer
from rlbuffers.memory import free, pinning
from tests.gpu_tools import capture, keep_busy, profiled, resident_bytes


def make_arena():
    arena = Arena({"a": Field((4,), "float16"), "b": Field((2,), "float32")})
    arena["a"], arena["b"] = [1, 2, 3, 4], [5, 6]
    return arena


def block_of(tensor):
    return tensor.untyped_storage().data_ptr()


def test_fields_lie_side_by_side_in_a_block_of_exact_size():
    arena = make_arena()
    assert bytes(arena.block.tolist()).hex() == "003c0040004200440000a0400000c040"
    assert arena.block.is_pinned() == torch.cuda.is_available()


def test_each_field_is_aligned_to_its_type():
    arena = Arena({"flag": Field((3,), "bool"), "pair": {"big": Field((), "int64")}})
    arena["pair"] = {"big": 2**53 + 1}
    assert (arena.nbytes, arena["pair"]["big"].item()) == (16, 2**53 + 1)


def test_to_gives_a_snapshot_in_one_block(device):
    arena = make_arena()
    moved = arena.to(device)
    arena["a"] = [0, 0, 0, 0]
    assert (moved["a"].tolist(), moved["b"].tolist()) == ([1, 2, 3, 4], [5, 6])
    assert moved["a"].device.type == device.type
    assert block_of(moved["a"]) == block_of(moved["b"]) != block_of(arena["a"])


def test_a_refused_value_changes_nothing():
    arena = make_arena()
    with pytest.raises(ValueError, match="a holds 70000"):
        arena["a"] = [9, 9, 9, 70000]
    with pytest.raises(ValueError, match=r"a has shape \(\), but \(4,\) was expected"):
        arena["a"] = 9
    with pytest.raises(KeyError, match="no field 'c'"):
        arena["c"] = 9
    assert arena["a"].tolist() == [1, 2, 3, 4]


def test_store_is_not_for_an_arena():
    with pytest.raises(ValueError, match="store, stack and compress are for ReplayBuffer"):
        Arena({"a": Field((4,), "float32", store="float16")})


def test_a_view_outlives_its_arena():
    view = make_arena()["b"]
    gc.collect()
    make_arena()["b"] = [0, 0]
    assert view.tolist() == [5, 6]


@dataclasses.dataclass(frozen=True)
class Frozen:
    image: torch.Tensor
    name: str


def test_transfer_keeps_the_nest_and_the_values(device):
    image = torch.arange(24.0).view(1, 2, 3, 4).contiguous(memory_format=torch.channels_last)
    point = collections.namedtuple("Point", "x y")(torch.tensor(True), 7)
    nest = {
        "frozen": Frozen(image, "kept"),
        "list": [torch.arange(10)[::3], point, torch.zeros(0, 2)],
        "user": collections.UserDict(half=torch.ones(3, dtype=torch.bfloat16).expand(2, 3)),
    }
    moved = transfer(nest, device)
    tensors = [moved["frozen"].image, moved["list"][0], moved["list"][1].x, moved["user"]["half"]]
    assert [t.tolist() for t in tensors] == [image.tolist(), [0, 3, 6, 9], True, [[1] * 3] * 2]
    assert (moved["frozen"].name, moved["list"][1].y, moved["list"][2].shape) == ("kept", 7, (0, 2))
    assert tensors[0].stride() == image.stride()
    assert {tensor.device.type for tensor in tensors} == {device.type}
    if device.type == "cuda":
        assert len(set(map(block_of, tensors))) == 1
        back = transfer(moved, "cpu")
        assert back["list"][0].tolist() == [0, 3, 6, 9]
        assert block_of(back["list"][0]) == block_of(back["frozen"].image)


def test_transfer_keeps_gradients(device):
    weight = torch.ones(2, requires_grad=True)
    (transfer([weight, torch.ones(1)], device)[0] * 3).sum().backward()
    assert weight.grad.tolist() == [3, 3]


@pytest.mark.parametrize(
    ("group", "files", "left"),
    [
        ("0::/", {}, 8_192_000),
        ("0::/job", {"job/memory.max": "max", "job/memory.current": "5"}, 8_192_000),
        (
            "0::/job/step",
            {
                "job/memory.max": "9000",
                "job/memory.current": "4000",
                "job/memory.stat": "inactive_file 500",
            },
            5500,
        ),
        (
            "7:cpu:/a\n4:memory:/docker/1",
            {"memory/memory.limit_in_bytes": "700", "memory/memory.usage_in_bytes": "100"},
            600,
        ),
    ],
)
def test_free_memory_heeds_containers(tmp_path, group, files, left):
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    files |= {"proc/meminfo": "MemTotal: 9000 kB\nMemAvailable: 8000 kB", "proc/self/cgroup": group}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free.free_host_bytes(tmp_path) == left


@pytest.mark.gpu
def test_a_move_is_one_copy_and_does_not_wait():
    arena, nest = make_arena(), {"a": torch.ones(3), "b": [torch.arange(5)]}
    transfer(nest, "cuda")
    assert profiled(lambda: arena.to("cuda")) == (1, [])
    assert profiled(lambda: transfer(nest, "cuda")) == (1, [])


@pytest.mark.gpu
def test_a_write_cannot_change_a_queued_copy():
    arena, source = make_arena(), torch.ones(4)
    keep_busy(50)
    moved, sent = arena.to("cuda"), transfer(source, "cuda")
    source.zero_()
    transfer(source, "cuda")
    arena["a"] = [0, 0, 0, 0]
    assert (moved["a"].tolist(), sent.tolist()) == ([1, 2, 3, 4], [1] * 4)

    graph, moved = capture(lambda: arena.to("cuda"))
    keep_busy(50)
    graph.replay()
    arena["a"] = [7, 7, 7, 7]
    assert moved["a"].tolist() == [0] * 4
    graph.replay()
    assert moved["a"].tolist() == [7] * 4
    arena.close()


@pytest.mark.gpu
def test_a_large_pinned_arena_takes_its_own_size():
    make_arena().to("cuda")
    before = resident_bytes()
    arena = Arena({"a": Field((4_400_000_000,), "uint8")})
    assert arena.block.is_pinned()
    assert 4.39e9 < resident_bytes() - before < 4.45e9


@pytest.mark.gpu
def test_refused_pinning_leaves_no_error_pending():
    device = torch.device("cuda", 0)
    block = pinning.pinned_bytes(4096, device)
    with pytest.raises(pinning.PinningError, match="refused to pin 4,096 bytes"):
        pinning._register(block.data_ptr(), 4096, device)  # it is registered already
    assert torch.ones(2, device="cuda").sum().item() == 2


@pytest.mark.gpu
@pytest.mark.parametrize("size", [4, 16_000, 1_000_000])
@pytest.mark.parametrize("pinned", [False, True])
def test_staging_is_used_again_only_when_it_is_safe(size, pinned):
    source, small = torch.zeros(size, pin_memory=pinned), torch.zeros(2, dtype=torch.int16)
    arena = Arena({"a": Field((size,), "float32")})
    for _ in range(8):  # so that no later call needs new memory
        warm = [transfer([source, small], "cuda") for _ in range(3)]
    del warm
    keep_busy(300)
    sent = [transfer([source.add_(1), small.add_(1)], "cuda") for _ in range(3)]
    assert not torch.cuda.current_stream().query(), "transfer waited for the queued work"
    moved = []
    for n in (1, 2, 3):
        arena["a"] = source.fill_(n)
        moved.append(arena.to("cuda")["a"])
    for n, (large, pair), field in zip((1, 2, 3), sent, moved, strict=True):
        assert large.unique().tolist() == pair.unique().tolist() == field.unique().tolist() == [n]
        assert block_of(large) == block_of(pair)


@pytest.mark.gpu
def test_pinned_memory_outlives_the_queued_copies_of_it():
    arena = Arena({"a": Field((1_000_000,), "float32")})
    arena["a"][:] = 7
    keep_busy(200)
    moved = arena["a"].to("cuda", non_blocking=True)
    del arena
    assert torch.cuda.current_stream().query(), "unpinning did not wait"
    assert moved.unique().tolist() == [7]


@pytest.mark.gpu
def test_an_arena_may_come_and_go_on_one_thread_while_another_captures():
    arenas, total = [make_arena()], torch.zeros((), device="cuda")
    block = weakref.ref(arenas[0]._padded())

    def captured():
        total.add_(1)
        with ThreadPoolExecutor(1) as pool:
            pool.submit(arenas.clear).result()
            pool.submit(lambda: make_arena().close()).result()
        total.add_(1)

    capture(captured)[0].replay()
    assert (total.item(), block(), pinning._unreleased) == (2, None, [])


def test_an_arena_takes_its_own_views_and_survives_pickling():
    arena = Arena({"square": Field((2, 2), "int16"), "flag": Field((), "bool")})
    arena["square"] = np.array([[1, 2], [3, 4]], np.int16)
    arena["square"] = arena["square"].t()
    twin = pickle.loads(pickle.dumps(arena))
    arena["square"] = torch.zeros(2, 2, dtype=torch.int16)
    assert (twin.nbytes, twin["square"].tolist()) == (9, [[1, 3], [2, 4]])


def test_transfer_enters_subclasses_and_read_only_mappings():
    class Row(list):
        pass

    moved = transfer(types.MappingProxyType({"row": Row([torch.ones(1)])}), "meta")
    assert (type(moved["row"]), moved["row"][0].device.type) == (Row, "meta")


@pytest.mark.gpu
def test_a_fork_is_told_that_it_cannot_use_a_pinned_arena():
    arena = make_arena()
    loader = torch.utils.data.DataLoader(
        [0], num_workers=1, collate_fn=lambda _: arena["a"], multiprocessing_context="fork"
    )
    with pytest.raises(RuntimeError, match="pin=False"):
        next(iter(loader))
