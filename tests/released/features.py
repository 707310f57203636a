"""A buffer for each feature of format 2. `python -m tests.released.features` saves the new ones."""

import json
import zlib

import numpy as np

from rlbuffers import ByEpisode, Field, LossAdjusted, Prioritized, ReplayBuffer
from tests.released.conftest import HERE
from tests.replay.support.samplers import Recent

FOLDER = HERE / "format_2"


def normalize_batch():
    fields = {"obs": Field((), "float32"), "action": Field((), "int64")}
    sampler = Prioritized(alpha=1, beta=1, eps=0, normalize="batch")
    buffer = ReplayBuffer(8, fields, sampler=sampler, device="cpu", seed=0)
    for t in range(4):
        buffer.add(t, t, t / 2, t + 1, t == 3, False)
    buffer.update_priorities(buffer.keys(), [0.0, 1.0, 2.0, 4.0])
    return buffer


def missing_final():
    fields = {"obs": Field((), "float32"), "action": Field((), "int64")}
    options = {"autoreset": "same_step", "missing_final": "drop"}
    buffer = ReplayBuffer(12, fields, device="cpu", seed=0, **options)
    for t in range(6):
        buffer.add(t % 3, t, t / 2, (t + 1) % 3, t == 2, t == 5)
    return buffer


def compress():
    """Frames of two segments. Chunks of 1 MiB have 246 such rows, so there are two."""
    obs = {
        "image": Field((2, 4200), "uint8", stack=2, compress=True),
        "speed": Field((), "float32"),
    }
    buffer = ReplayBuffer(250, {"obs": obs, "action": Field((), "int64")}, device="cpu", seed=0)
    frames = np.full((262, 4200), 9, np.uint8)
    frames[np.arange(262), np.arange(262) * 16] = np.arange(262) % 256
    frames[100, 4000:4100] = np.arange(100)
    for t in range(260):
        obs, next_obs = ({"image": frames[i : i + 2], "speed": i} for i in (t, t + 1))
        buffer.add(obs, t, t / 2, next_obs, t == 259, False)
    return buffer


def finite():
    fields = {"obs": Field((), "float32", finite=True), "action": Field((), "int64")}
    buffer = ReplayBuffer(8, fields, device="cpu", seed=0)
    for t in range(3):
        buffer.add(t, t, t / 2, t + 1, t == 2, False)
    return buffer


def on_bad_step():
    fields = {"obs": Field((), "float32"), "action": Field((), "int64")}
    buffer = ReplayBuffer(12, fields, on_bad_step="drop", device="cpu", seed=0)
    for t, reward in enumerate([0.5, 1, np.nan, 2, 3]):
        buffer.add(t, t, reward, t + 1, False, False)
    return buffer


def _two_episodes(sampler):
    fields = {"obs": Field((), "float32"), "action": Field((), "int64")}
    buffer = ReplayBuffer(6, fields, sampler=sampler, device="cpu", seed=0)
    for t in range(6):
        buffer.add(t, t, t / 2, t + 1, t == 3, False)
    return buffer


def by_episode():
    return _two_episodes(ByEpisode())


def min_priority():
    buffer = _two_episodes(LossAdjusted(alpha=0.5, min_priority=0.01))
    buffer.update_priorities(buffer.keys(), 0.04 * np.arange(len(buffer)))
    return buffer


def own_sampler():
    return _two_episodes(Recent())


def discount():
    fields = {"obs": Field((), "float32"), "action": Field((), "int64")}
    fields["discount"] = Field((), "float32")
    buffer = ReplayBuffer(8, fields, n_step=3, gamma=0.5, device="cpu", seed=0)
    for t, own in enumerate([1, 0.5, 1, 0.25]):
        buffer.add(t, t, 2**t, t + 1, False, False, discount=own)
    return buffer


def agents():
    fields = dict.fromkeys(("obs", "action", "reward", "discount"), Field((2,), "float32"))
    buffer = ReplayBuffer(8, fields, agents=["red", 7], n_step=2, gamma=0.5, device="cpu", seed=0)
    buffer.add(*[{"red": 1, 7: 2}] * 4, {"red": False, 7: True}, {"red": False, 7: False})
    buffer.add({"red": 1, 7: 2}, *[{"red": 3}] * 3, {"red": False}, {"red": True})
    return buffer


_ALL = (compress, finite, missing_final, normalize_batch, on_bad_step)
_ALL += (agents, by_episode, discount, min_priority, own_sampler)
BUILDERS = {each.__name__: each for each in _ALL}


def summary(value):
    """A list. Of an observation with an image, it has a checksum for each step."""
    if isinstance(value, dict):
        parts = zip(value["image"].numpy(), value["speed"].tolist(), strict=True)
        return [zlib.crc32(image, int(speed)) for image, speed in parts]
    return value.tolist()


def observe(buffer):
    """What a buffer holds, and the weights of its next draw."""
    held, batch = buffer.get(buffer.keys()), buffer.sample(200)
    weights = dict(zip(batch.key.tolist(), batch.weight.tolist(), strict=True))
    found = {name: summary(value) for name, value in held.items()}
    return found | {"weight": [weights[key] for key in sorted(weights)]}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for feature, build in BUILDERS.items():
        if not (path := FOLDER / f"{feature}.rlbuffer").exists():
            (buffer := build()).save(path)
            path.with_suffix(".json").write_text(json.dumps(observe(buffer)) + "\n")
