import ctypes
import multiprocessing
import threading
import time

import pytest
import torch

from rlbuffers.replay.draw.cpu.batch import Team

LARGE = 10**6


@pytest.fixture(autouse=True)
def three_threads(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)


def as_c(function):
    return ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function)


def test_large_work_runs_once_on_each_of_torchs_threads():
    team, seen = Team(), []
    assert (team.size(1000), team.size(LARGE)) == (1, 3)
    team.run(as_c(lambda argument: seen.append((threading.get_ident(), argument))), 7, 3, LARGE)
    assert len(seen) == len(set(seen)) == 3
    assert {argument for _, argument in seen} == {7}


def test_after_a_stall_the_caller_works_alone_for_a_while(monkeypatch):
    team, clock = Team(), [0]
    monkeypatch.setattr(time, "perf_counter", lambda: clock[-1])
    team.run(as_c(lambda _: clock.append(0.3)), 0, 3, LARGE)
    assert team.size(LARGE) == 1
    clock.append(100)
    assert team.size(LARGE) == 3


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_fork_does_not_wait_for_its_parents_threads():
    context = multiprocessing.get_context("fork")
    size = context.Value("i", 0)
    child = context.Process(target=lambda: setattr(size, "value", Team().size(LARGE)))
    child.start()
    child.join()
    assert size.value == 1
