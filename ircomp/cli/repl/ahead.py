"""Following a value through the passes to come, to the layouts that it will have."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.ir import Module, Value
from ircomp.pipeline import Pass, arranged
from ircomp.report.layouts import Tiling, tilings_of
from ircomp.targets import Options

#: Passes hand names on, and no text can spell this one.
_MARK = "the value that is followed"


def _marked(module: Module) -> list[Value]:
    args = [arg for function in module.functions for arg in function.body.args]
    ops = [op for function in module.functions for op in function.body.walk()]
    args += [arg for op in ops for region in op.regions for arg in region.args]
    values = (*args, *(result for op in ops for result in op.results))
    return [value for value in values if value.name == _MARK and value.is_tensor]


def future_layouts(
    values: Sequence[Value], module: Module, passes: Sequence[Pass], options: Options
) -> tuple[list[Tiling], str]:
    """The last layouts that the passes give the values, and any pass that does away with them."""
    names = [value.name for value in values]
    try:
        for value in values:
            value.name = _MARK
        return _last_layouts(module, passes, options)
    finally:
        for value, name in zip(values, names):
            value.name = name


def _last_layouts(
    module: Module, passes: Sequence[Pass], options: Options
) -> tuple[list[Tiling], str]:
    found: list[Tiling] = []
    for entry in arranged(passes, options):
        module = entry.run(module, options)
        if not (later := _marked(module)):
            return found, entry.name
        found = [t for value in later for t in tilings_of(value, module, options.target)] or found
    return found, ""
