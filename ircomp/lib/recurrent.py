"""Recurrent layers. The inputs of all steps are multiplied at once, ahead of the loop."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TypeAlias

from ircomp.ir import INDEX
from ircomp.lib.activations import sigmoid
from ircomp.lib.contraction import linear
from ircomp.lib.control import repeat
from ircomp.lib.formula import Term, size_term
from ircomp.lib.movement import chunks
from ircomp.lib.tensor import Formula, Tensor, apply

#: From one step's projected inputs and the states to the next states, of which the first is output.
Cell: TypeAlias = Callable[..., list[Tensor]]


def recur(
    cell: Cell,
    projected: Tensor,
    states: Sequence[Tensor],
    reverse: bool,
    lengths: Tensor | None = None,
) -> list[Tensor]:
    """All outputs, then the last states. ``projected`` is steps by batch by gates. Beyond the
    length of a sequence, its states stay as they are and its outputs are zero."""
    steps, batch, width = projected.shape
    b = projected.b
    limits = lengths and lengths.reshape([batch, 1])

    def step(counter: Term, outputs: Tensor, *old: Tensor) -> list[Tensor]:
        t = steps - 1 - counter.value.size if reverse else counter.value.size
        new = cell(projected.slice(0, t, 1).reshape([batch, width]), *old)
        output = new[0]
        if limits:
            now = size_term(b, t)
            running = apply(lambda length: now < length.cast(INDEX), limits)
            output = apply(lambda runs, h: runs.select(h, 0), running, output)
            new = [apply(Term.select, running, *pair) for pair in zip(new, old)]
        return [outputs.with_window([t, 0, 0], output.unsqueeze(0)), *new]

    return repeat(steps, [states[0].zeros([steps, *states[0].shape]), *states], step)


def tanh(x: Term) -> Term:
    return x.math("tanh")


def rnn_cell(weights: Tensor, f: Formula = tanh) -> Cell:
    return lambda x, h: [apply(f, x + linear(h, weights))]


def gru_cell(
    weights: Tensor,
    bias: Tensor,
    order: str,
    resets_product: bool,
    f: Formula = sigmoid,
    g: Formula = tanh,
) -> Cell:
    """``order`` has the letters of the update and the reset gate, ``z`` and ``r``, and ends with
    ``h``. The reset gate multiplies the last product with its bias, or else the state before it."""
    size = weights.shape[1]

    def cell(x: Tensor, h: Tensor) -> list[Tensor]:
        count = 3 if resets_product else 2
        products = linear(h, weights.slice(0, 0, count * size), bias.slice(0, 0, count * size))
        given, own = dict(zip(order, chunks(x, 1, 3))), dict(zip(order, chunks(products, 1, count)))
        z, r = (apply(f, given[gate] + own[gate]) for gate in "zr")
        last = weights.slice(0, 2 * size, size), bias.slice(0, 2 * size, size)
        candidate = given["h"] + (r * own["h"] if resets_product else linear(r * h, *last))
        return [apply(lambda z, new, old: (1 - z) * g(new) + z * old, z, candidate, h)]

    return cell


def lstm_cell(
    weights: Tensor | Callable[[Tensor], Tensor],
    order: str,
    functions: Sequence[Formula] = (sigmoid, tanh, tanh),
    peepholes: Tensor | None = None,
    coupled: bool = False,
) -> Cell:
    """``order`` has the letters of the gates, ``i``, ``f``, ``o`` and ``c``; peepholes are in the
    order ``iof``. If ``coupled``, what is let in is forgotten. A function in place of the
    weights multiplies the state by them."""
    f, g, squash = functions
    peep = dict(zip("iof", chunks(peepholes, 0, 3))) if peepholes else {}

    def cell(x: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
        products = linear(h, weights) if isinstance(weights, Tensor) else weights(h)
        sums = dict(zip(order, chunks(x + products, 1, 4)))

        def gate(name: str, memory: Tensor) -> Tensor:
            return apply(f, sums[name] + peep[name] * memory if peep else sums[name])

        i = gate("i", c)
        c = (1 - i if coupled else gate("f", c)) * c + i * apply(g, sums["c"])
        return [gate("o", c) * apply(squash, c), c]

    return cell
