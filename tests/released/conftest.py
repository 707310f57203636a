import json
from pathlib import Path

import numpy as np
import pytest

from tests.released.observe import DRAWS, as_json

HERE = Path(__file__).parent
RELEASES = sorted(HERE.glob("[0-9]*"))


def assert_holds(found, expected, tolerance=1e-6):
    """Everything in `expected` is in `found`, which may have more: later releases add names."""
    assert expected
    found = as_json(found)
    for name, value in expected.items():
        assert name in found, f"{name} is missing"
        assert np.shape(found[name]) == np.shape(value), f"{name} has another shape"
        if name.endswith("share"):  # both sides count random draws; this is 6 standard deviations
            limit = 6 * np.sqrt(2 * np.array(value) / DRAWS)
            assert (np.abs(np.subtract(found[name], value)) < limit).all(), f"{name} differs"
        elif np.asarray(value).dtype.kind == "f":
            np.testing.assert_allclose(found[name], value, tolerance, tolerance, err_msg=name)
        else:
            assert found[name] == value, f"{name} differs"


def stored(pattern):
    """Parametrises `path` with each release's matching files, and `expected` with their values."""
    paths = sorted(path for release in RELEASES for path in release.glob(pattern))
    paths = [path for path in paths if path.suffix != ".json"]
    assert paths, f"No release has {pattern}."
    cases = [(path, json.loads(path.with_suffix(".json").read_text())) for path in paths]
    ids = [str(path.relative_to(HERE)) for path in paths]
    return pytest.mark.parametrize(("path", "expected"), cases, ids=ids)
