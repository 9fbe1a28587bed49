"""Tensor operations built from core ops. Front ends and passes build with them: see docs/lib.md."""

from ircomp.lib.adaptive import adaptive_average_pool
from ircomp.lib.checks import check_that, checked_between, checked_divisor
from ircomp.lib.contraction import einsum, einsum_text, linear, matmul
from ircomp.lib.control import repeat, repeat_while
from ircomp.lib.folding import as_extent, size_of
from ircomp.lib.formula import Term, loop_index, size_term
from ircomp.lib.heads import attention, causal_mask, join_heads, rotate, split_heads
from ircomp.lib.indexing import (
    checked,
    coordinates,
    cumulative,
    flat_nonzero,
    gather,
    nonzero,
    put,
    put_along_axis,
    scan,
    scatter,
    take,
    take_along_axis,
)
from ircomp.lib.movement import (
    arange,
    chunks,
    concatenate,
    depth_to_space,
    flip,
    pad,
    pad_axis,
    pad_from_inside,
    repeat_each,
    slice_between,
    split,
    stack,
    tile,
    triangle,
    wrapped,
)
from ircomp.lib.normalization import (
    batch_norm,
    group_norm,
    layer_norm,
    log_softmax,
    softmax,
    statistics,
)
from ircomp.lib.quantization import centred, dequantize, dynamic_parameters, quantize, saturated
from ircomp.lib.reductions import (
    arg_extreme,
    limits,
    log_sum_exp,
    maximum_of,
    mean_of,
    minimum_of,
    product_of,
    reduce_axes,
    sum_of,
    widened,
)
from ircomp.lib.reshaping import reshape, reshape_copying_zeros
from ircomp.lib.sorting import largest, sort, top_k
from ircomp.lib.tensor import (
    Tensor,
    apply,
    broadcast_shape,
    constant,
    from_scalars,
    full,
    generate,
    scalars_of,
)
from ircomp.lib.transposed import transposed_convolution
from ircomp.lib.windows import (
    Window,
    average_pool,
    convolution,
    max_pool,
    max_pool_places,
    sum_pool,
)

__all__ = [
    "Tensor", "Term", "Window", "adaptive_average_pool", "apply", "arange", "arg_extreme",
    "as_extent", "attention", "average_pool", "batch_norm", "broadcast_shape", "causal_mask",
    "centred", "check_that", "checked", "checked_between", "checked_divisor", "chunks",
    "concatenate", "constant", "convolution", "coordinates", "cumulative", "depth_to_space",
    "dequantize", "dynamic_parameters", "einsum", "einsum_text", "flat_nonzero", "flip",
    "from_scalars", "full", "gather", "generate", "group_norm", "join_heads", "largest",
    "layer_norm", "limits", "linear", "log_softmax", "log_sum_exp", "loop_index", "matmul",
    "max_pool", "max_pool_places", "maximum_of", "mean_of", "minimum_of", "nonzero", "pad",
    "pad_axis", "pad_from_inside", "product_of", "put", "put_along_axis", "quantize", "reduce_axes",
    "repeat", "repeat_each", "repeat_while", "reshape", "reshape_copying_zeros", "rotate",
    "saturated", "scalars_of", "scan", "scatter", "size_of", "size_term", "slice_between",
    "softmax", "sort", "split", "split_heads", "stack", "statistics", "sum_of", "sum_pool", "take",
    "take_along_axis", "tile", "top_k", "transposed_convolution", "triangle", "widened", "wrapped",
]  # fmt: skip
