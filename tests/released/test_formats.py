"""Buffer files of version 1 and runs of format 1. No folder of them is ever written again."""

import json
import pickle
import shutil
import struct

import numpy as np
import pytest
import torch
import xxhash
from torch.utils import _pytree as pytree

from rlbuffers import Hindsight, ReplayBuffer
from rlbuffers.training import load_policy
from tests.released.conftest import HERE
from tests.released.user_code import train_py

VERSION_1 = HERE / "version_1"
KINDS = ["uniform", "prioritized", "loss_adjusted", "hindsight"]


def distance(achieved, desired):
    return -(achieved - desired).abs().sum(-1)


def test_a_run_of_format_1_resumes(tmp_path):
    shutil.copytree(HERE / "format_1", tmp_path, dirs_exist_ok=True)
    assert load_policy(tmp_path)([0, 0, 0, 0]) in (0, 1)
    train_py(f"resume={tmp_path}", "total_steps=120")
    result = json.loads((tmp_path / "result.json").read_text())
    buffer = ReplayBuffer.load(tmp_path / "checkpoints/step_000000120/buffer_0.rlbuffer")
    assert (result["updates"], len(buffer)) == (19, 120)


@pytest.mark.parametrize("how", ["as it was", "with compress"])
def test_an_atari_run_with_raw_frames_resumes(tmp_path, how):
    shutil.copytree(HERE / "format_1_atari", tmp_path, dirs_exist_ok=True)
    before = ReplayBuffer.load(tmp_path / "checkpoints/step_000000030/buffer_0.rlbuffer", "cpu")
    arguments = {
        "as it was": [f"resume={tmp_path}"],
        "with compress": [f"resume={tmp_path}", "buffer.compress=true"],
    }
    train_py(*arguments[how], "total_steps=32")
    after = ReplayBuffer.load(tmp_path / "checkpoints/step_000000032/buffer_0.rlbuffer", "cpu")
    assert after.fields["obs"].compress == (how != "as it was")
    kept = after.keys()[:-2]
    assert len(kept) == 6
    assert torch.equal(after.get(kept).obs, before.get(kept).obs)


def test_auto_does_not_continue_an_old_run_with_todays_settings(tmp_path, capsys):
    shutil.copytree(HERE / "format_1_atari", tmp_path, dirs_exist_ok=True)
    with pytest.raises(SystemExit):
        train_py("experiment=pong_dqn", "resume=auto", f"hydra.run.dir={tmp_path}")
    assert f"resume={tmp_path}" in capsys.readouterr().err


def test_hindsight_must_be_passed_again():
    with pytest.raises(ValueError, match="Pass it again"):
        ReplayBuffer.load(VERSION_1 / "hindsight.rlbuffer")


@pytest.mark.parametrize("kind", KINDS)
def test_files_of_version_1_open(kind):
    """`expected.json` is what their buffers held."""
    expected = json.loads((VERSION_1 / "expected.json").read_text())[kind]
    relabel = Hindsight(distance) if kind == "hindsight" else None
    buffer = ReplayBuffer.load(VERSION_1 / f"{kind}.rlbuffer", device="cpu", relabel=relabel)
    held = buffer.get(buffer.keys())
    ids = held.id.tolist()
    assert sorted(ids) == sorted(expected["transitions"]["id"])
    in_order = held[torch.tensor([ids.index(id) for id in expected["transitions"]["id"]])]
    as_lists = pytree.tree_map(torch.Tensor.tolist, dict(in_order))
    assert json.loads(json.dumps(as_lists)) == expected["transitions"]
    assert buffer.stats().items() >= expected["stats"].items()
    batch = buffer.sample(2000)
    weights = dict(zip(map(str, batch.id.tolist()), batch.weight.tolist(), strict=True))
    assert weights == pytest.approx(expected["weights"])


def with_header(data, change):
    """The file with another header, under a checksum that is right."""
    length = struct.unpack_from("<I", data, 12)[0]
    header = change(data[16 : 16 + length])
    start = data[:12] + struct.pack("<I", len(header)) + header
    return start + xxhash.xxh3_64(start).digest() + data[24 + length :]


def with_setting(**settings):
    return lambda data: with_header(data, lambda h: json.dumps(json.loads(h) | settings).encode())


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: b"", "it is empty"),
        (lambda data: pickle.dumps([1, 2, 3] * 20), "not a saved ReplayBuffer"),
        (lambda data: data[:5], "cut short"),
        (lambda data: data[:-1], "cut short: it should have"),
        (lambda data: data + b"\0", "bytes past its end"),
        (lambda data: data[:8] + b"\2" + data[9:], "format version 2"),
        (lambda data: data[:12] + b"\xff" * 4 + data[16:], "past the limit of 1,048,576"),
        (lambda data: data[:30] + b"!" + data[31:], "checksum of its header"),
        (lambda data: with_header(data, lambda _: b"[" * 100_000), "nested deeper than the limit"),
        (lambda data: with_header(data, lambda _: b'"\\' * 400_000), "cannot be loaded"),
        (lambda data: with_header(data, lambda _: b"[]"), "header is malformed"),
        (with_setting(used_rows=10**15, capacity=10**15), "cut short: it should have"),
        (with_setting(sampler={"kind": "os.system"}), "header is malformed"),
    ],
)
def test_a_bad_file_is_refused_with_the_cause(tmp_path, damage, message):
    (tmp_path / "bad").write_bytes(damage((VERSION_1 / "uniform.rlbuffer").read_bytes()))
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.load(tmp_path / "bad")


def saved_again(path):
    return ReplayBuffer.load(path, device="cpu").state_dict()["snapshot"].numpy().tobytes()


@pytest.mark.parametrize(
    "files",
    [[VERSION_1 / f"{kind}.rlbuffer" for kind in KINDS[:3]], [HERE / "format_2/compress.rlbuffer"]],
    ids=["plain", "packed"],
)
def test_ten_thousand_mutated_files_give_an_error_or_the_original(tmp_path, files, free_memory):
    free_memory(10**9)
    random, path, opened = np.random.default_rng(0), tmp_path / "mutated", 0
    originals, states = [file.read_bytes() for file in files], list(map(saved_again, files))
    for trial in range(10_000):
        original = originals[trial % len(files)]
        data = bytearray(original)
        at, size = random.integers(len(data) if trial % 2 else 24), random.integers(1, 9)
        match trial // 6 % 6:
            case 0:
                data[at] ^= 1 << random.integers(8)
            case 1:
                data[at : at + size] = random.bytes(size)
            case 2:
                data[at : at + size] = bytes(size)
            case 3:
                del data[at : at + size if trial % 5 else None]
            case 4:
                data[at:at] = random.bytes(size)
            case 5:
                data[at:] = originals[random.integers(len(files))][at + (len(files) == 1) :]
        path.write_bytes(data)
        try:
            state = saved_again(path)
        except ValueError:
            continue
        opened += 1
        assert state in states
    assert 0 < opened < 2000
