"""A buffer for each feature of format 2. `python -m tests.released.features` saves the new ones."""

import json

from rlbuffers import Field, Prioritized, ReplayBuffer
from tests.released.conftest import HERE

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


BUILDERS = {"missing_final": missing_final, "normalize_batch": normalize_batch}


def observe(buffer):
    """What a buffer holds, and the weights of its next draw."""
    held, batch = buffer.get(buffer.keys()), buffer.sample(200)
    weights = dict(zip(batch.key.tolist(), batch.weight.tolist(), strict=True))
    found = {name: value.tolist() for name, value in held.items()}
    return found | {"weight": [weights[key] for key in sorted(weights)]}


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for feature, build in BUILDERS.items():
        if not (path := FOLDER / f"{feature}.rlbuffer").exists():
            (buffer := build()).save(path)
            path.with_suffix(".json").write_text(json.dumps(observe(buffer)) + "\n")
