"""The one global that is no state: each call finds new random bits in it."""

from __future__ import annotations

from collections.abc import Mapping

from ircomp.ir import I64, Type

ENTROPY = "random.entropy"


def is_entropy(name: str, type: Type | None) -> bool:
    return name == ENTROPY and type is I64


def carried_over(variables: Mapping[str, Type]) -> list[str]:
    """The globals through which a call can depend on earlier ones."""
    return [name for name, type in variables.items() if not is_entropy(name, type)]
