import os
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch

from rlbuffers import Field, ReplayBuffer
from tests.replay.conftest import SCALARS, build
from tests.replay.support.helpers import play

ROOT = Path(__file__).parents[2]


def python(*arguments):
    environment = {k: v for k, v in os.environ.items() if k != "TRITON_INTERPRET"}
    done = subprocess.run(
        [sys.executable, *arguments], cwd=ROOT, env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_importing_loads_no_trainer_no_compiler_and_no_cuda():
    heavy = ["lightning", "hydra", "gymnasium", "numba", "triton", "cudnn", "torch._dynamo"]
    code = f"import sys, torch, rlbuffers; print([m for m in {heavy} if m in sys.modules])"
    assert python("-c", f"{code}; print(torch.cuda.is_initialized())").split() == ["[]", "False"]


def test_every_kernel_compiles_for_sm90():
    built = set(python("-m", "tests.replay.support.compile_for_sm90").split())
    plans = {"_plan_transitions", "_plan_sequences"}
    writes = {"_write_journal", "_rewrite", "_set_priorities", "_normalize_weights"}
    codec = {"make_copies", "_address_of", "decode_frames"}
    steps = {"judge_steps", "apply_outcomes", "sum_episodes"}
    assert built == {*plans, *writes, *codec, *steps, "_gather", "_key_at"}


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"capacity": 1}, "one transition takes 2 rows"),
        ({"capacity": 7, "num_envs": 4}, "4 environments need at least 8"),
        ({"capacity": 10.5}, "capacity must be a whole number"),
        ({"n_step": 0}, "n_step must be at least 1"),
        ({"gamma": 1.5}, "gamma must be a number from 0 to 1"),
        ({"gamma": float("nan")}, "gamma must be"),
        ({"autoreset": "same"}, "autoreset must be"),
        ({"storage": "tape"}, "storage must be"),
        ({"storage": "disk"}, "needs a directory"),
        ({"directory": "."}, 'directory is for storage="disk"'),
        ({"storage": "pinned"}, "makes batches on a CUDA GPU"),
        ({"device": "cuda:99"}, "was asked for"),
        ({"sampler": "prioritized"}, "sampler must be"),
        ({"fields": {"obs": SCALARS["obs"]}}, 'with "obs" and "action"'),
        ({"fields": {**SCALARS, "obs": (4,)}}, "obs.0 must be a Field"),
        ({"fields": {**SCALARS, "reward": {"a": SCALARS["obs"]}}}, "reward must be one Field"),
        ({"fields": {**SCALARS, "action": Field(2, "bool", stack=2)}}, "only observations"),
        ({"fields": {**SCALARS, "next_mask": SCALARS["obs"]}}, "action mask, belongs in obs"),
        *(
            ({"fields": {**SCALARS, name: SCALARS["obs"]}}, f"may not be named '{name}'")
            for name in ("info", "key", "mask", "to", "split", "final_obs", "env", "priority", "_a")
        ),
    ],
)
def test_a_buffer_that_cannot_be_is_refused(change, message):
    with pytest.raises(ValueError, match=message):
        ReplayBuffer(**{"capacity": 10, "fields": SCALARS, "device": "cpu", **change})


def test_a_buffer_larger_than_free_memory_is_refused_with_both_sizes(free_memory):
    fields = {**SCALARS, "obs": Field((84, 84), "uint8")}
    free_memory(2_000_000_000)
    with pytest.raises(MemoryError, match=r"needs 7\.09 GB of host memory, but 2\.00 GB is free"):
        ReplayBuffer(1e6, fields)


def test_a_closed_buffer_refuses_calls_but_its_batches_stay(make_buffer):
    buffer = make_buffer()
    play(buffer, [3])
    batch = buffer.sample(2)
    buffer.close()
    buffer.close()
    with pytest.raises(ValueError, match="closed"):
        buffer.sample(1)
    assert batch.reward.tolist() == [3, 3]


class Drawing(torch.utils.data.IterableDataset):
    def __init__(self, buffer):
        self.buffer = buffer

    def __iter__(self):
        yield self.buffer.sample(1).obs


@pytest.mark.parametrize("start", ["fork", "spawn"])
def test_dataloader_workers_get_an_error_and_never_a_stale_copy(start):
    buffer = build("host")
    play(buffer, [1])
    loader = torch.utils.data.DataLoader(
        Drawing(buffer), num_workers=1, multiprocessing_context=start
    )
    with pytest.raises(RuntimeError, match="num_workers=0"):
        next(iter(loader))


def test_one_thread_can_add_while_another_samples(storage):
    buffer = build(storage, 6, {**SCALARS, "obs": Field((64,), "float32")})
    steps = 10 if storage == "interpreted" else 3000

    def add(start, end):
        for t in range(start, end):
            buffer.add(torch.full((64,), t), t, t, torch.full((64,), t + 1), False, False)

    add(0, 1)
    writer, batches = threading.Thread(target=add, args=(1, steps)), []
    writer.start()
    while writer.is_alive() and len(batches) < steps:
        batches.append(buffer.sample(8))
    writer.join()
    assert buffer.stats()["added"] == steps
    for batch in batches:
        assert (batch.obs == batch.action[:, None]).all()
        assert (batch.next_obs == batch.reward[:, None] + 1).all()
