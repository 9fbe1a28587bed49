"""Measure or check ircomp: python bench COMMAND [ARGUMENTS]. See bench/README.md."""

import argparse
import ast
import runpy
import sys
from pathlib import Path

#: Each is the script of that name.
SCRIPTS = """peers sweep op-sweep torch-backend decode precisions generate first-token workers
ablation costs many-cores arm-kernels compile-times scaling big-weights big-checkpoints
opinfo fuzz-onnx fuzz-layers wrong-passes planted-faults"""
#: Each is a module of that package.
GROUPS = {"cases": "zoo hub models ops kernels", "run-on": "qemu bochs wine web"}
COMMANDS = SCRIPTS.split()
COMMANDS += [f"{group} {name}" for group, names in GROUPS.items() for name in names.split()]
MODULES = {command: command.replace("-", "_").replace(" ", ".") for command in COMMANDS}


def summary(module: str) -> str:
    """The first line of its docstring. Importing it would need its packages."""
    file = Path(__file__).parent.joinpath(*module.split(".")).with_suffix(".py")
    return (ast.get_docstring(ast.parse(file.read_text())) or "").splitlines()[0]


def main() -> None:
    for command, module in MODULES.items():
        count = len(command.split())
        if sys.argv[1 : 1 + count] == command.split():
            del sys.argv[1 : 1 + count]
            runpy.run_module(module, run_name="__main__", alter_sys=True)
            return
    listing = "\n".join(f"  {name:16} {summary(module)}" for name, module in MODULES.items())
    parser = argparse.ArgumentParser(
        "python bench", description=__doc__, epilog=f"commands:\n{listing}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )  # fmt: skip
    parser.add_argument("command", nargs=argparse.REMAINDER, help="each takes --help")
    parser.parse_args()
    parser.error(f"the commands are:\n{listing}")


if __name__ == "__main__":
    main()
