"""The listings and the file names of docs/architecture.md are true."""

import re
import shlex

import pytest
from commands import ROOT, output

PAGE = (ROOT / "docs" / "architecture.md").read_text()
PACKAGE = ROOT / "ircomp"
RUNS = re.findall(r"```console\n\$ ircomp (.*?)\n(.*?)```", PAGE, re.S)
EXCERPTS = re.findall(r"```python\n# (\S+)\n(.*?)```", PAGE, re.S)


def assert_excerpt(listing, text):
    """The pieces between ``...`` stand in the text in order, whatever the white space."""
    text = " ".join(text.split())
    for piece in listing.split("..."):
        piece = " ".join(piece.split())
        assert piece in text, piece
        text = text[text.index(piece) + len(piece) :]


def test_every_listing_is_checked():
    assert len(RUNS) + len(EXCERPTS) == len(re.findall(r"```(?!text)\w", PAGE))


@pytest.mark.parametrize(("command", "listing"), RUNS, ids=[command for command, _ in RUNS])
def test_a_command_prints_its_listing(command, listing, monkeypatch):
    monkeypatch.chdir(ROOT)
    assert_excerpt(listing, output(*shlex.split(command)))


@pytest.mark.parametrize(("file", "listing"), EXCERPTS, ids=[file for file, _ in EXCERPTS])
def test_a_file_holds_its_excerpt(file, listing):
    assert_excerpt(listing, (PACKAGE / file).read_text())


def test_the_files_that_it_names_exist():
    names = re.findall(r"`([\w/]+(?:\.py|\.ll|/))`", PAGE)
    assert not [name for name in names if not ((PACKAGE / name).exists() or (ROOT / name).exists())]
