"""Launches every kernel of the buffer in each of its forms, for a compiler or a sanitizer."""

import numpy as np
import torch

from rlbuffers import ByEpisode, Field, Hindsight, Prioritized
from tests.replay.conftest import build
from tests.replay.support.samplers import Recent
from tests.replay.support.simulator import TYPED, Simulator
from tests.replay.support.world import COMPRESSED, DISCOUNTED, GOALS, LAYOUTS, Screen, World


def exercise(storage):
    for sampler in (None, Prioritized(normalize="batch")):
        world = World(storage, LAYOUTS["nested"], 0, ring=30, sampler=sampler).run(40)
        buffer, keys = world.buffer, world.buffer.keys()
        buffer.sample(37)
        buffer.get(keys[1:4])
        buffer.update(keys[0], state=world.fresh("state"))
        buffer.sample_sequences(1, 4)
        buffer.sample_sequences(16, 2, across_episodes=True, full=True, final_step=True)
    buffer.update_priorities(keys[1:2], torch.ones(1, device=keys.device))
    buffer.update_priorities(keys.repeat(100), keys.repeat(100).double())
    for writer, fields in zip(("host", "device"), DISCOUNTED.values(), strict=True):
        for sampler in (ByEpisode(), Recent(), Prioritized()):
            world = World(storage, fields, 1, ring=30, sampler=sampler, writer=writer)
            world.gives_priorities = isinstance(sampler, Prioritized)
            buffer = world.run(40).buffer
            keys = buffer.key_at(0, torch.arange(2))
            buffer.update(keys, reward=np.ones((2, *buffer.fields["reward"].shape)))
            if writer == "device" or isinstance(sampler, ByEpisode):
                buffer.sample(37)
                buffer.sample_sequences(3, 4, layout="arrival", full=sampler == ByEpisode())
    for strategy in ("final", "episode"):
        relabel = Hindsight(lambda achieved, desired: achieved[:, 0], strategy=strategy)
        World(storage, GOALS, 0, ring=30, n_step=1, relabel=relabel).run(40).buffer.sample(5)
    for fields in COMPRESSED.values():
        packed = Screen(storage, fields, 0, ring=9).run(40).buffer
        for size in (1, 200):
            packed.sample(size)
        packed.sample_sequences(2, 3)
        packed.state_dict()
    Simulator(storage, TYPED["robot"], 0, "device", "same_step", 300).run(6)
    Simulator(storage, TYPED["nested"], 1, "device", "next_step", sampler=Prioritized()).run(9)
    Simulator(storage, TYPED["robot"], 2, "device", None).run(6)
    atari = build(
        storage, 6, {"obs": Field((4, 84, 84), "uint8", stack=4), "action": Field((), "int64")}
    )
    black = np.zeros((4, 84, 84), np.uint8)
    for _ in range(8):
        atari.add(black, 0, 0, black, False, False)
    atari.sample(3)
    atari.sample(40)  # too many programs for one launch


if __name__ == "__main__":
    for name in ("pinned", "device"):
        exercise(name)
    torch.cuda.synchronize()
    print("every kernel ran")
