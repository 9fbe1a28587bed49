"""``ircomp check`` for lower precisions: what they do to logits, and which layers lose most."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from ircomp.calibration.programs import before_lowering
from ircomp.calibration.samples import Call
from ircomp.calibration.shares import probing
from ircomp.cli.compiling import calibrated, options_from
from ircomp.ir import Array, Module
from ircomp.report.compare import divergence
from ircomp.report.text import printable, shape_text, table
from ircomp.runtime.signature import Signature
from ircomp.targets import Options
from ircomp.targets.options import PRECISIONS

_LAYERS_SHOWN = 5


def variants(args: Namespace, module: Module) -> dict[str, Options]:
    """What is compared, by the name of its row: f32, and then the most lossy last."""
    stored = options_from(args, precision="f32")
    exact = replace(stored, precision="f32", calibration=None)
    found = {p: replace(exact, precision=p) for p in PRECISIONS if p in ("f32", *args.precision)}
    *_, lowest = found.values()
    if args.max_error is not None:
        return found | {"chosen": calibrated(args, module, lowest)}
    if args.calibration:  # The calibrator refuses a lowest precision that is not an integer.
        integers = [p for p in found if p.startswith("int")] or [lowest.precision]
        found |= {p: calibrated(args, module, found[p]) for p in integers}
    return found | ({"tuned": stored} if stored.calibration else {})


def logits_lines(signature: Signature, results: Mapping[str, Sequence[Array]]) -> Iterator[str]:
    """For the results that have "logits" in their name."""
    rows = [["precision", "result", "kl", "top-1 agrees"]]
    for precision, found in list(results.items())[1:]:
        for port, ours, exact in zip(signature.results, found, results["f32"]):
            is_sound = ours.shape == exact.shape and ours.size and ours.ndim
            if "logits" in port.name.lower() and "float" in ours.dtype.name and is_sound:
                kl, agreement = divergence(ours, exact)
                rows.append([precision, printable(port.name), f"{kl:.2g}", f"{agreement:.1%}"])
    if rows[1:]:
        yield from ["", *table(rows, "<<>>")]


def layer_lines(module: Module, name: str, options: Options, call: Call) -> Iterator[str]:
    """Each error is measured with all other layers exact."""
    if options.precision == "f32":
        return
    with probing(before_lowering(module, options), options) as probe:
        if len(probe.layers) < 2:
            return
        suspects = (-probe.shares([call])).argsort(kind="stable")[: 2 * _LAYERS_SHOWN].tolist()
        errors = probe.squared_errors([call], [[number] for number in suspects]) ** 0.5
    rows = [["error", "bits", "shape", "weights"]]
    for place in (-errors).argsort(kind="stable")[:_LAYERS_SHOWN]:
        layer = probe.layers[suspects[place]]
        cells = f"{errors[place]:.2g}", str(layer.bits), shape_text(layer.shape)
        rows.append([*cells, printable(layer.name)])
    yield from ["", f"Of {len(probe.layers)} layers, these lose most in {name}, each by itself:"]
    yield from table(rows, ">><<")
