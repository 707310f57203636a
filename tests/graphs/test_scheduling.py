"""Kernels get lanes, and wait for those whose memory they need."""

import random

import pytest

from rlbuffers.graphs.compiling.scheduling import Lanes


def test_twins_get_lanes_of_their_own_and_their_sum_waits_for_both():
    lanes = Lanes(4)
    tasks = [("", "x"), ("x", "a"), ("x", "b"), ("a", "c"), ("b", "d"), ("cd", "e"), ("", "x")]
    found = [lanes.add(reads, writes) for reads, writes in tasks]
    assert found == [(0, []), (0, []), (1, [0]), (0, []), (1, []), (1, [3]), (2, [2, 1])]


@pytest.mark.parametrize("count", [1, 2, 5])
def test_tasks_that_share_written_memory_keep_their_order(count):
    choose, lanes = random.Random(count), Lanes(count)
    tasks, last, follows = [], {}, []
    for task in range(300):
        reads, writes = (set(choose.sample(range(25), choose.randint(0, 2))) for _ in range(2))
        is_barrier = choose.random() < 0.03
        lane, waits = lanes.add(reads, writes, is_barrier)
        direct = [*waits, *([last[lane]] if lane in last else [])]
        follows.append(set(direct).union(*(follows[each] for each in direct)))
        last[lane] = task
        for earlier, (read, written, was_barrier) in enumerate(tasks):
            if is_barrier or was_barrier or writes & (read | written) or reads & written:
                assert earlier in follows[task]
        tasks.append((reads, writes, is_barrier))
