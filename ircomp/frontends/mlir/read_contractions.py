"""The named contractions, convolutions and poolings. A name's letters give its indexing maps."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from ircomp.frontends.mlir.clauses import Clauses, lowers
from ircomp.frontends.mlir.read_scalars import scaled
from ircomp.ir import AffineMap, ScalarType, Size, Value, affine
from ircomp.lib.formula import Term, compute, multiply_add, on_terms
from ircomp.ops import build
from ircomp.ops.builder import require
from ircomp.ops.structured import Spelling

#: The loops in MLIR's order, then the loops that each operand uses.
_CONTRACTIONS = {
    "dot": "k: k k .",
    "matvec": "mk: mk k m",
    "vecmat": "nk: k kn n",
    "matmul": "mnk: mk kn mn",
    "matmul_transpose_a": "mnk: km kn mn",
    "matmul_transpose_b": "mnk: mk nk mn",
    "batch_matvec": "bmk: bmk bk bm",
    "batch_vecmat": "bnk: bk bkn bn",
    "batch_matmul": "bmnk: bmk bkn bmn",
    "batch_matmul_transpose_a": "bmnk: bkm bkn bmn",
    "batch_matmul_transpose_b": "bmnk: bmk bnk bmn",
    "batch_reduce_matmul": "bmnk: bmk bkn mn",
    "mmt4d": "MNKmnk: MKmk NKnk MNmn",
    "batch_mmt4d": "bMNKmnk: bMKmk bNKnk bMNmn",
    "quantized_matmul": "mnk: mk kn . . mn",
    "quantized_batch_matmul": "bmnk: bmk bkn . . bmn",
    "matmul_unsigned": "mnk: mk kn mn",
}
UNSIGNED_CAST = "{cast = #linalg.type_fn<cast_unsigned>}"
_TAKE_MAPS = ("matmul", "batch_matmul", "batch_reduce_matmul", "contract")

_WINDOWED = """
    conv_1d conv_1d_ncw_fcw conv_1d_nwc_wcf conv_2d conv_2d_nchw_fchw conv_2d_nchw_fchw_q
    conv_2d_ngchw_fgchw conv_2d_ngchw_gfchw conv_2d_ngchw_gfchw_q conv_2d_nhwc_fhwc
    conv_2d_nhwc_fhwc_q conv_2d_nhwc_hwcf conv_2d_nhwc_hwcf_q conv_2d_nhwgc_gfhwc
    conv_2d_nhwgc_gfhwc_q conv_3d conv_3d_ncdhw_fcdhw conv_3d_ndhwc_dhwcf conv_3d_ndhwc_dhwcf_q
    depthwise_conv_1d_ncw_cw depthwise_conv_1d_nwc_wc depthwise_conv_1d_nwc_wcm
    depthwise_conv_2d_nchw_chw depthwise_conv_2d_nhwc_hwc depthwise_conv_2d_nhwc_hwc_q
    depthwise_conv_2d_nhwc_hwcm depthwise_conv_2d_nhwc_hwcm_q depthwise_conv_3d_ncdhw_cdhw
    depthwise_conv_3d_ndhwc_dhwc depthwise_conv_3d_ndhwc_dhwcm
    pooling_ncw_max pooling_ncw_sum pooling_nchw_max pooling_nchw_sum pooling_ndhwc_max
    pooling_ndhwc_min pooling_ndhwc_sum pooling_nhwc_max pooling_nhwc_max_unsigned pooling_nhwc_min
    pooling_nhwc_min_unsigned pooling_nhwc_sum pooling_nwc_max pooling_nwc_max_unsigned
    pooling_nwc_min pooling_nwc_min_unsigned pooling_nwc_sum
"""


def _maps(loops: str, operands: Sequence[str], windows: Mapping[str, Size]) -> list[AffineMap]:
    """A map for each word. The first operand reads the letters of ``windows`` through them."""
    dims = {letter: affine.dim(position) for position, letter in enumerate(loops)}
    return [
        AffineMap(len(loops), tuple(meaning[letter] for letter in word.strip(".")))
        for word, meaning in zip(operands, [{**dims, **windows}, *[dims] * len(operands)])
    ]


def maps_text(maps: Sequence[AffineMap]) -> str:
    return f"indexing_maps = [{', '.join(map(str, maps))}]"


def _default_maps(name: str) -> list[AffineMap]:
    loops, operands = _CONTRACTIONS[name].split(":")
    return _maps(loops, operands.split(), {})


@lowers("linalg.contract", *(f"linalg.{name}" for name in _CONTRACTIONS))
def _contraction(c: Clauses) -> Value:
    given = c.name.removeprefix("linalg.")
    name = given.removesuffix("_unsigned").partition("_transpose")[0]
    unsigned = given.endswith("unsigned") or c.casts_unsigned
    if name == "contract" or (name in _TAKE_MAPS and "indexing_maps" in c.fields):
        maps = list(c.maps(3))
    else:
        maps = _default_maps(given)
    c.takes(len(maps) - 1)
    words = [maps_text(maps)] if name == "contract" or maps != _default_maps(name) else []
    words += [UNSIGNED_CAST] if unsigned else []
    spelling = Spelling(f"linalg.{name}", " ".join(words))
    body = on_terms(c.b, multiply_add(unsigned))
    return build.generic(c.b, c.ins, c.outs, maps, body, spelling, c.kernel)[0]


@lowers("linalg.scaled_contract")
def _scaled_contraction(c: Clauses) -> Value:
    c.takes(4)

    def factor(x: Term, scale: Term, to: ScalarType) -> Term:
        if x.type.kind == scale.type.kind == "float":  # As arith.scaling_extf.
            return scaled(x, scale, to, Term.__mul__)
        return x.to(to) * scale.to(to)

    def formula(a: Term, a_scale: Term, b: Term, b_scale: Term, out: Term) -> Term:
        return out + factor(a, a_scale, out.type) * factor(b, b_scale, out.type)

    return compute(c.b, c.ins, c.outs[0], c.maps(5), formula)


def _steps(c: Clauses, name: str, rank: int) -> tuple[int, ...]:
    steps: tuple[int, ...] = c.get(name, [int], (1,) * rank)
    require(len(steps) == rank and min(steps) > 0, f"expected {rank} positive {name}")
    return steps


def _pool(how: str, unsigned: bool) -> Callable[..., Term]:
    def formula(x: Term, _: Term, out: Term) -> Term:
        x = x.to(out.type, unsigned)
        if how == "sum":
            return out + x
        return out.by_kind(f"{how}imumf", f"{how}{'ui' if unsigned else 'si'}", x)

    return formula


def _window_letters(name: str) -> list[str]:
    """Lower-case letters are the result's loops, and capitals those of the window."""
    words = name.removeprefix("linalg.").removeprefix("depthwise_").split("_")
    if words[0] == "pooling":
        image = result = words[1]
        kernel = "".join(letter for letter in image if letter in "dhw")
    else:
        image, kernel = words[2:4] or ["dhw"[-int(words[1][0]) :]] * 2
        multiplier = "m" if "m" in kernel else ""
        result = image.replace("c", "f") if "f" in kernel else image + multiplier
    kernel = "".join(letter.upper() if letter in "dhw" else letter for letter in kernel)
    return [image, kernel, "", "", result] if words[-1] == "q" else [image, kernel, result]


#: The ops that keep their names in the IR. The others are printed as one of these.
NAMES = tuple(
    f"linalg.{name}"
    for name in ("contract", *_CONTRACTIONS, *_WINDOWED.split())
    if "matmul_transpose" not in name and name != "matmul_unsigned"
)


def operand_letters(name: str) -> list[str]:
    """A letter for each dim of each operand. For ``linalg.contract`` they are a matmul's."""
    spec = (_CONTRACTIONS | {"contract": _CONTRACTIONS["matmul"]}).get(name.removeprefix("linalg."))
    return [word.strip(".") for word in spec.split()[1:]] if spec else _window_letters(name)


@lowers(*(f"linalg.{name}" for name in _WINDOWED.split()))
def _windowed(c: Clauses) -> Value:
    words = c.name.split("_")
    operands = _window_letters(c.name)
    image, kernel, *_, result = operands
    formula = _pool(words[2], words[-1] == "unsigned") if "pooling" in c.name else multiply_add()
    spatial = [letter for letter in image if letter in "dhw"]
    loops = result + "".join(letter for letter in kernel if letter not in result)
    steps = {name: _steps(c, name, len(spatial)) for name in ("dilations", "strides")}
    windows = {
        x: affine.dim(loops.index(x)) * stride + affine.dim(loops.index(x.upper())) * dilation
        for x, stride, dilation in zip(spatial, steps["strides"], steps["dilations"])
    }
    c.takes(len(operands) - 1)
    stated = ", ".join(
        f"{name} = dense<{list(step)}> : tensor<{len(step)}xi64>"
        for name, step in steps.items()
        if max(step) > 1
    )
    spelling = Spelling(c.name, stated and f"{{{stated}}}")
    maps = _maps(loops, operands, windows)
    body = on_terms(c.b, formula)
    return build.generic(c.b, c.ins, c.outs[:1], maps, body, spelling, c.kernel)[0]
