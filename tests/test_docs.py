"""The manual's code runs, its links lead somewhere, and it has every setting."""

import re
from collections import defaultdict
from pathlib import Path

import pytest
import yaml

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").glob("*.md"))]
# Other pages have rows of the same names, such as the buffer's `seed`, that mean something else.
SETTINGS_PAGES = [ROOT / "docs" / "training.md", ROOT / "docs" / "resuming.md"]
CONFIGS = ROOT / "configs"
# The trainer's settings are Lightning's own, and its manual explains them.
CONFIG_FILES = sorted(file for file in CONFIGS.rglob("*.yaml") if file.parent.name != "trainer")


def code_of(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("page", [page for page in PAGES if code_of(page)], ids=lambda p: p.name)
def test_the_code_of_a_page_runs_in_order(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    names = {}
    for block in code_of(page):
        exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_no_python_block_is_fenced_so_that_it_is_not_run(page):
    fenced = re.findall(
        r"^ *(```|~~~)(.*?)\n(.*?)^ *\1", page.read_text(), re.DOTALL | re.MULTILINE
    )
    python = [
        code
        for _, language, code in fenced
        if "py" in language.lower() or re.search(r"^ *(from \S+ )?import ", code, re.MULTILINE)
    ]
    assert python == code_of(page)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def table_rows():
    """For each name in the first cell of a table's row, the names in the rest of such rows.

    A heading such as `agent.` or `experiment=` is a prefix of the names beneath it. A row that
    has nothing after its first cell explains nothing, and is left out.
    """
    rows = defaultdict(set)
    text = "\n".join(page.read_text() for page in SETTINGS_PAGES)
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        heading, _, *lines = table.splitlines()
        prefix = "".join(re.findall(r"^\| `(\w+[.=])` \|", heading))
        for line in lines:
            first, rest = line[1:].split("|", 1)
            if rest.strip("| "):
                for name in re.findall(r"`([^`]+)`", first):
                    rows[prefix + name].update(re.findall(r"`(\w+)[^`]*`", rest))
    return rows


def settings_of(file):
    """The names by which a command overrides the file's keys, such as `agent.tau`."""
    text = file.read_text()
    package = re.match(r"# @package (\S+)", text)
    parents = package[1].split(".") if package else file.relative_to(CONFIGS).parent.parts
    prefix = "".join(f"{parent}." for parent in parents if parent != "_global_")
    for key, value in yaml.safe_load(text).items():
        if key in ("defaults", "hydra") or key.startswith("_"):
            continue
        if not prefix and isinstance(value, dict):
            yield from (f"{key}.{inner}" for inner in value)
        else:
            yield prefix + key


def name_of(file):
    return str(file.relative_to(CONFIGS).with_suffix(""))


@pytest.mark.parametrize("file", CONFIG_FILES, ids=name_of)
def test_every_setting_is_explained_in_its_own_row_or_that_of_its_group(file):
    rows, missing = table_rows(), []
    for setting in settings_of(file):
        group, _, key = setting.rpartition(".")
        in_group = rows.get(f"{group}.*", set()) | rows.get(group.replace(".", "/"), set())
        if setting not in rows and key not in in_group:
            missing.append(setting)
    assert missing == []


def test_every_choice_is_listed_under_its_group():
    rows, missing = table_rows(), []
    for file in CONFIG_FILES:
        group, _, choice = name_of(file).rpartition("/")
        listed = f"{group}={choice}" in rows or choice in rows.get(group, ())
        if group and choice != "default" and not listed:
            missing.append(f"{group}={choice}")
    assert missing == []
