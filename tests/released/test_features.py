"""Buffer files of format 2, one for each feature. None is ever written again."""

import json
import struct

import pytest

from rlbuffers import ReplayBuffer
from rlbuffers.replay.snapshot.header import FEATURES
from tests.released.conftest import assert_holds
from tests.released.features import FOLDER, observe
from tests.released.test_formats import KINDS, VERSION_1, saved_again, with_setting
from tests.replay.support.samplers import Recent


def version_and_header(data):
    version, length = struct.unpack_from("<II", data, 8)
    return version, json.loads(data[16 : 16 + length])


@pytest.mark.parametrize("feature", FEATURES)
def test_each_feature_has_a_file_that_opens_and_is_saved_with_it_again(feature):
    path = FOLDER / f"{feature}.rlbuffer"
    expected = json.loads(path.with_suffix(".json").read_text())
    code = {"sampler": Recent()} if feature == "own_sampler" else {}
    assert_holds(observe(buffer := ReplayBuffer.load(path, device="cpu", **code)), expected)
    for data in (path.read_bytes(), buffer.state_dict()["snapshot"].numpy().tobytes()):
        version, header = version_and_header(data)
        assert version == 2
        assert feature in header["features"]


@pytest.mark.parametrize("kind", KINDS[:3])
def test_a_buffer_that_needs_nothing_new_keeps_the_header_of_format_1(kind):
    path = VERSION_1 / f"{kind}.rlbuffer"
    assert version_and_header(saved_again(path)) == version_and_header(path.read_bytes())


@pytest.mark.parametrize(
    ("change", "message"),
    [
        # The name comes first, since an unknown feature may change any other entry.
        (with_setting(features=["normalize_batch", "sparse"], fields=0), "lacks: 'sparse'. Upgr"),
        (with_setting(features=[]), r"lists the features \[\], but uses \['normalize_batch'\]"),
        (with_setting(features=7), "header is malformed"),
        (lambda data: with_setting()(data[:8] + b"\1" + data[9:]), "version 1 does not match"),
        (lambda data: data[:8] + b"\3" + data[9:], "format version 3, .* needs an upgrade"),
    ],
)
def test_a_file_is_refused_for_its_features(tmp_path, change, message):
    (tmp_path / "bad").write_bytes(change((FOLDER / "normalize_batch.rlbuffer").read_bytes()))
    with pytest.raises(ValueError, match=message):
        ReplayBuffer.load(tmp_path / "bad")
