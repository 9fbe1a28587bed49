"""``torch._foreach_*`` as one ordinary op for each tensor of a list."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

aten = torch.ops.aten

#: What ``_foreach_NAME`` does to each tensor, where that is not ``torch.NAME``.
_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    "addcdiv": lambda x, y, z, value=1: x.addcdiv(y, z, value=value),
    "addcmul": lambda x, y, z, value=1: x.addcmul(y, z, value=value),
    "copy": aten.copy.default,
    "maximum": torch.clamp_min,
    "minimum": torch.clamp_max,
    "norm": lambda x, ord=2, dtype=None: torch.linalg.vector_norm(x, ord, dtype=dtype),
    "powsum": lambda x, ord=2, dtype=None: x.to(dtype or x.dtype).abs().pow(ord).sum(),
    "zero": torch.zeros_like,
}


def _rows(operands: Sequence[Any]) -> Iterator[tuple[Any, ...]]:
    """A list has an item for each call, and any other operand goes to all of them."""
    count = next(len(x) for x in operands if isinstance(x, list | tuple))
    return zip(*(x if isinstance(x, list | tuple) else [x] * count for x in operands), strict=True)


def _computed(function: Callable[..., Tensor], *operands: Any, **options: Any) -> list[Tensor]:
    return [function(*row, **options) for row in _rows(operands)]


def _written(function: Callable[..., Tensor], *operands: Any, **options: Any) -> None:
    """In turn, since an operand may be a tensor that an earlier call wrote."""
    for row in _rows(operands):
        row[0].copy_(function(*row, **options))


def _rules(suffix: str, rule: Callable[..., Any]) -> Iterator[tuple[Any, Callable[..., Any]]]:
    listed = (x.removeprefix("_foreach_") for x in dir(torch) if x.startswith("_foreach_"))
    for name in dict.fromkeys(x.removesuffix("_") for x in listed):
        packet = getattr(aten, f"_foreach_{name}{suffix}", None)
        function = _FUNCTIONS.get(name) or getattr(torch, name, None)
        for overload in packet.overloads() if packet and function else ():
            has_tensor_of_factors = overload == "Tensor" and name.startswith("addc")
            if not overload.endswith("out") and not has_tensor_of_factors:
                yield getattr(packet, overload), partial(rule, function)


RULES = dict(_rules("", _computed))
IN_PLACE = dict(_rules("_", _written))
