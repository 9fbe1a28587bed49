"""Several modules as one, with a public function for each."""

from __future__ import annotations

from collections.abc import Container, Mapping, Sequence
from dataclasses import replace

from ircomp.errors import Error
from ircomp.ir import Function, Module, Type, Value
from ircomp.ops.builder import Builder
from ircomp.ops.entropy import is_entropy
from ircomp.passes.common import Renamer


def main_function(module: Module) -> Function | None:
    """The only public function, or else ``main``."""
    public = [function for function in module.functions if function.public]
    return next((f for f in public if f.name == "main" or len(public) == 1), None)


class _Copier(Renamer):
    def arguments(self, old: Sequence[Value]) -> Sequence[Value]:
        """One module may be given twice, and two functions must not share values."""
        return self.new_arguments(old)


def _unused(name: str, owner: str, *taken: Container[str]) -> str:
    while any(name in names for names in taken):
        name = f"{name}.{owner}"
    return name


def _one_initializer(initializers: Sequence[Function]) -> Function:
    def run_all() -> list[Value]:
        for function in initializers:
            b.inline(function.body, [])
        return []

    b = Builder()
    return replace(initializers[0], body=b.block([], run_all))


def _joined_metadata(modules: Mapping[str, Module]) -> dict[str, str]:
    """A key on whose value the modules disagree becomes ``function.key``."""
    joined = {}
    for name, module in modules.items():
        for key, value in module.metadata.items():
            is_agreed = all(other.metadata.get(key, value) == value for other in modules.values())
            joined[key if is_agreed else f"{name}.{key}"] = value
    return joined


def join(modules: Mapping[str, Module]) -> Module:
    """Each module's main function gets the name that the module has here. All else is private to
    it, its state included."""
    functions: list[Function] = []
    initializers: list[Function] = []
    variables: dict[str, Type] = {}
    taken = set(modules)
    for name, module in modules.items():
        if (main := main_function(module)) is None:
            raise Error(f"the source of {name!r} needs one public function, or one called main")
        new_names = {main.name: name}
        for function in module.functions:
            if function is not main and not function.initializes:
                new_names[function.name] = _unused(function.name, name, taken)
                taken.add(new_names[function.name])
        new_variables = {}
        for old, type in module.globals.items():
            new_variables[old] = old if is_entropy(old, type) else _unused(old, name, variables)
            variables[new_variables[old]] = type
        for function in module.functions:
            renamed = _Copier(new_variables, new_names).function(function)
            if function.initializes:
                initializers.append(renamed)
            else:
                public = function is main
                functions.append(replace(renamed, name=new_names[function.name], public=public))
    functions += [_one_initializer(initializers)] if initializers else []
    first = next(iter(modules.values()))
    metadata = _joined_metadata(modules)
    return replace(first, functions=tuple(functions), globals=variables, metadata=metadata)
