"""The manual's commands and code are run, page by page, in a folder with the examples.

A comment before a block says that it `needs` packages, that it is a `file` for later commands, or
that it is `slow`. Slow blocks take many seconds or the network, and run only with WHOLE_MANUAL=1, as
in CI; so do the README's commands. A page whose packages are missing runs its other blocks, and then
counts as skipped. Text blocks must be part of what the block before them printed.
"""

import importlib.util
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from commands import EXAMPLES, ROOT, output

BLOCK = re.compile(r"(?:<!-- (.*) -->\n)?```(\w*)\n((?s:.*?))```")
IS_WHOLE = os.environ.get("WHOLE_MANUAL") == "1"
FILES = {page.stem: page for page in sorted((ROOT / "docs").glob("*.md"))}
FILES["bench"] = ROOT / "bench" / "README.md"
#: Models are fetched once, not for each page.
HUB_CACHE = os.environ.get("HF_HOME") or str(Path.home() / ".cache" / "huggingface")
#: By page, the languages of the listings that tests of their own check: test_architecture.py,
#: passes/test_encodings.py, report/test_plan_command.py and backend/test_deployment.py.
CHECKED_ELSEWHERE = {
    "architecture": {"console", "python", "text"},
    "encodings": {"mlir"},
    "planning": {"console"},
    "c-interface": {"c"},
}
PAGES = {
    page: [
        (note, language, text)
        for note, language, text in BLOCK.findall(file.read_text())
        if language not in CHECKED_ELSEWHERE.get(page, ())
    ]
    for page, file in FILES.items()
}


def is_installed(name):
    return all(map(importlib.util.find_spec, (name.partition(".")[0], name)))


def run_line(line):
    """A plain ircomp command runs in this process, which saves starting Python."""
    line, _, source = line.partition(" < ") if line.startswith("ircomp") else (line, "", "")
    if line.startswith("ircomp"):
        return output(*shlex.split(line)[1:], stdin=Path(source).read_text() if source else "")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    script = f'set -o pipefail; ircomp() {{ python -m ircomp "$@"; }}; {line}'
    done = subprocess.run(["bash", "-c", script], env=environment, capture_output=True, text=True)
    assert done.returncode == 0, f"{line}\n{done.stderr}"
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in PAGES if PAGES[page]])
def test_page(page, tmp_path, monkeypatch):
    if page in ("getting-started", "c-interface") and not shutil.which("cc"):
        pytest.skip("there is no C compiler")
    shutil.copytree(EXAMPLES, tmp_path / "examples")
    (tmp_path / "bench").symlink_to(ROOT / "bench")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("HF_HOME", HUB_CACHE)
    names, printed, missing = {}, "", set()
    for note, language, text in PAGES[page]:
        needed = note.split()[1:] if note.startswith("needs ") else []
        absent = {name for name in needed if not is_installed(name)}
        missing |= absent
        if (note == "slow" and not IS_WHOLE) or absent:
            continue
        if note.startswith("file "):
            Path(note.split()[1]).write_text(text)
        elif language == "python":
            exec(text, names)
        elif language == "sh":
            printed = "".join(map(run_line, text.splitlines()))
        elif language == "text":
            assert text in printed
    if missing:
        pytest.skip(f"some blocks need {', '.join(sorted(missing))}")


def test_no_block_is_left_unrun():
    for page, blocks in PAGES.items():
        for note, language, text in blocks:
            assert note.partition(" ")[0] in ("", "needs", "file", "slow"), (page, note)
            assert language in ("sh", "python", "text") or note.startswith("file "), (page, text)


def test_the_benchmarks_that_it_cites_exist():
    commands = runpy.run_path(str(ROOT / "bench" / "__main__.py"))["COMMANDS"]
    manual = "".join(file.read_text() for file in FILES.values())
    cited = re.findall(r"(?:python bench |`(?=(?:race|study|run-on) ))([\w -]+)", manual)
    assert cited and not [words for words in cited if not words.startswith(tuple(commands))]


if IS_WHOLE:

    def test_the_readme_works_in_a_fresh_clone(tmp_path):
        subprocess.run(["git", "clone", "-q", ROOT, tmp_path], check=True)
        # The command for the tests gets one file, or it would run this test again.
        settings = {"PYTEST_ADDOPTS": "tests/docs/test_examples.py", "PYTHONPATH": ""}
        settings |= {"XDG_CACHE_HOME": str(tmp_path / "cache"), "HF_HOME": HUB_CACHE}
        for _, _, line in BLOCK.findall((ROOT / "README.md").read_text()):
            subprocess.run(
                ["bash", "-c", line], cwd=tmp_path, env=os.environ | settings, check=True
            )


def anchors(page):
    titles = re.findall(r"^#+ (.*)", page.read_text(), re.M)
    return {re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles}


def test_links_lead_somewhere():
    broken = []
    for page in (ROOT / "README.md", *FILES.values()):
        prose = re.sub(r"(?s)```.*?```", "", page.read_text())
        for file, anchor in re.findall(r"\]\(([\w./-]*)(?:#([\w-]+))?\)", prose):
            linked = page.parent / file if file else page
            if not linked.exists() or (anchor and anchor not in anchors(linked)):
                broken.append(f"{page.name}: {file}#{anchor}")
    assert not broken


def test_every_option_and_example_is_described():
    manual = "".join(page.read_text() for page in (ROOT / "docs").glob("*.md"))
    names = re.findall(r"^    (\w+) ", output("--help"), re.M)
    assert "compile" in names
    for name in names:
        options = set(re.findall(r"--[a-z-]+", output(name, "--help")))
        assert {option for option in options if option not in manual} == set()
    examples = (file.name for file in EXAMPLES.iterdir() if file.name != "__pycache__")
    assert not [name for name in examples if f"examples/{name}" not in manual and ".ir" not in name]
