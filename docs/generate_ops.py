"""Write ops.md from the tables that the parser itself uses: ``python docs/generate_ops.py``."""

from itertools import groupby
from pathlib import Path
from textwrap import fill

import ircomp.frontends.mlir  # noqa: F401  (registers the readers)
from ircomp.frontends.mlir.reader import READERS
from ircomp.ir import SCALAR_TYPES

INTRODUCTION = """# Supported ops and types

`python docs/generate_ops.py` writes this page from the parser's tables.

## Element types

"""
MODULE_LEVEL = """
## At module level

`builtin.module`, `func.func`, `util.func`, `util.global`, `util.initializer`, `ml_program.global`,
`flow.executable`
"""


def page() -> str:
    types = fill(", ".join(f"`{t}`" for t in SCALAR_TYPES.values()), 100) + "\n"
    sections = []
    names = sorted(name.split(".", 1) for name in READERS if "." in name)
    for dialect, ops in groupby(names, lambda name: name[0]):
        sections.append(f"\n## {dialect}\n\n{fill(', '.join(f'`{op}`' for _, op in ops), 100)}\n")
    return INTRODUCTION + types + MODULE_LEVEL + "".join(sections)


if __name__ == "__main__":
    Path(__file__).with_name("ops.md").write_text(page())
