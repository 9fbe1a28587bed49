"""The systems that ircomp writes libraries for, and which of them an output is meant for."""

from __future__ import annotations

from importlib import import_module
from pathlib import Path

from ircomp import host
from ircomp.backend.systems.system import System
from ircomp.errors import Error

__all__ = ["STATIC_SUFFIXES", "System", "default_target", "kind_of", "system_for"]

#: By ``--os``: the suffix of its libraries, and the class in its file, which is imported on demand.
_SYSTEMS = {
    "linux": (".so", "Linux"),
    "windows": (".dll", "Windows"),
    "macos": (".dylib", "MacOS"),
    "web": (".wasm", "Web"),
}
STATIC_SUFFIXES = (".a", ".o")


def _named(name: str) -> type[System]:
    if name not in _SYSTEMS:
        raise Error(f"unknown system '{name}': choose {', '.join(_SYSTEMS)}")
    kind: type[System] = getattr(import_module(f"{__name__}.{name}"), _SYSTEMS[name][1])
    return kind


def kind_of(output: Path | None, name: str | None) -> type[System]:
    """The suffix names the system. For any other it is the one named, or else this one."""
    by_suffix = {suffix: system for system, (suffix, _) in _SYSTEMS.items()}
    implied = by_suffix.get(output.suffix.lower()) if output else None
    if implied and name and _named(name) is not _named(implied):
        raise Error(f"cannot write {output} for {name}: that suffix is for {implied}")
    return _named(implied or name or host.SYSTEM)


def system_for(arch: str, output: Path | None = None, name: str | None = None) -> System:
    """Without an ``output``, this system, or for another architecture the first that has it."""
    kind = kind_of(output, name)
    if output is None and arch not in kind.usual_targets:
        kind = next((each for each in map(_named, _SYSTEMS) if arch in each.usual_targets), kind)
    if arch not in kind.usual_targets:
        usual = " or ".join(kind.usual_targets.values())
        raise Error(f"ircomp writes no {arch} code for {kind.title}: name a target such as {usual}")
    return kind(arch)


def default_target(output: Path, name: str | None = None) -> str:
    """This CPU, if the output's system runs on its architecture."""
    usual = kind_of(output, name).usual_targets
    return "host" if host.ARCH in usual else next(iter(usual.values()))
