"""Programs and commands that were written for a release still fit this one."""

import json

import pytest

from tests.released import interface
from tests.released.conftest import RELEASES

each_release = pytest.mark.parametrize("release", RELEASES, ids=lambda path: path.name)


@each_release
def test_documented_names_keep_their_signatures(release):
    lines = (release / "names.txt").read_text().splitlines()
    faults = list(filter(None, map(interface.fault, lines)))
    assert not faults, "\n".join(faults)


@each_release
def test_the_command_keeps_its_choices_and_keys(release):
    for choice, keys in json.loads((release / "settings.json").read_text()).items():
        missing = set(keys) - interface.setting_keys(*choice.split())
        assert not missing, f"train.py {choice} no longer takes {sorted(missing)}."


@pytest.mark.parametrize(
    ("now", "accepted"),
    [
        ("(a, b=1, *, c=2, **more)", True),
        ("(a, b=1, new=0, *, newer=0, c=2, **others)", True),
        ("(a=0, b=1, c=2, **more)", True),
        ("(a, *, c=2, **more)", False),
        ("(a, b=1, **more)", False),
        ("(a, b=1, *, c=2)", False),
        ("(x, b=1, *, c=2, **more)", False),
        ("(a, new=0, b=1, *, c=2, **more)", False),
        ("(a, *, b=1, c=2, **more)", False),
        ("(a, /, b=1, *, c=2, **more)", False),
        ("(a, b=0, *, c=2, **more)", False),
        ("(a, b=1, *, c, **more)", False),
        ("(a, b=1, *, c=2, new, **more)", False),
    ],
)
def test_a_signature_may_only_grow(now, accepted):
    assert interface.accepts(now, then="(a, b=1, *, c=2, **more)") == accepted
