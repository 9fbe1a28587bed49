"""The ops of the tensor and flow dialects that make, recast or look into tensors."""

from __future__ import annotations

from collections.abc import Sequence

from ircomp.frontends.mlir.read_core import colon_tensor, conversion, empty_of
from ircomp.frontends.mlir.reader import Reader, reads
from ircomp.ir import INDEX, Size, TensorType, Value, index
from ircomp.ir.machine_integers import with_quotients_cancelled
from ircomp.lib.reinterpret import reinterpreted
from ircomp.lib.tensor import Tensor
from ircomp.ops import build
from ircomp.ops.builder import Builder, require, sizes_of, tensor_of
from ircomp.ops.encoding import SetEncoding
from ircomp.ops.scalar import constant_of
from ircomp.ops.tensor import FromElements, Insert


def _shaped(r: Reader, tensor: Value) -> Value:
    """``tensor``, checked against the ``: T{%m, %n}`` that follows."""
    r.check(tensor, colon_tensor(r))
    r.dims()
    return tensor


def shape_of(r: Reader, type: TensorType, dynamic: Sequence[Value]) -> tuple[Size, ...]:
    return sizes_of(r.extents(type, dynamic))


@reads("tensor.cast")
def _cast(r: Reader) -> Value:
    source = r.value()
    return r.result(source, conversion(r, source, "to"))


@reads("tensor.rank")
def _rank(r: Reader) -> Value:
    return build.index_value(r.b, len(r.check(r.value(), colon_tensor(r)).shape))


def _listed_size(b: Builder, sizes: Value, position: int) -> Size:
    """An element of a list of sizes, symbolic where the list is made in plain sight."""
    if (data := constant_of(sizes)) is not None:
        return int(data[position])
    if sizes.owner and isinstance(sizes.kind, FromElements):
        return build.convert(b, sizes.owner.operands[position], INDEX).size
    return build.convert(b, build.extract(b, sizes, [position]), INDEX).size


@reads("tensor.reshape")
def _reshape(r: Reader) -> Value:
    source, sizes = r.value(), r.enclosed("(", Reader.value)
    outputs = r.signature([source, sizes])
    wanted = tensor_of(Value(outputs[0])).shape if outputs else ()
    fits = sizes.shape == (len(wanted),) and sizes.element.kind == "int" and source.is_tensor
    require(fits, f"expected a tensor and a list of {len(wanted)} sizes")
    shape = [n if isinstance(n, int) else _listed_size(r.b, sizes, i) for i, n in enumerate(wanted)]
    return r.results([build.reshape(r.b, source, with_quotients_cancelled(shape))], outputs)[0]


@reads("tensor.generate")
def _generate(r: Reader) -> Value:
    dynamic = r.values()
    body = r.region()
    type = colon_tensor(r)
    r.check_all(body.results, [type.element])
    r.check_all(body.args, [INDEX] * len(type.shape))
    shape = shape_of(r, type, dynamic)
    return build.generate(r.b, shape, type.element, lambda *at: r.b.inline(body, at)[0])


@reads("tensor.splat", "flow.tensor.splat")
def _splat(r: Reader) -> Value:
    value = r.value()
    dynamic = r.optional("[", Reader.value)
    type = colon_tensor(r)
    return build.fill(r.b, r.check(value, type.element), empty_of(r, type, dynamic + r.dims()))


@reads("linalg.init_tensor")
def _init_tensor(r: Reader) -> Value:
    shape, type = sizes_of(r.mixed()), colon_tensor(r)
    return r.result(build.empty(r.b, shape, type.element), type)


@reads("flow.tensor.empty", "flow.tensor.alloca", "bufferization.alloc_tensor")
def _allocate(r: Reader) -> Value:
    dynamic = r.optional("(", Reader.value)
    if r.accept("copy"):
        return r.result(r.enclosed("(", Reader.value), colon_tensor(r))
    return empty_of(r, colon_tensor(r), dynamic + r.dims())


@reads("tensor.insert", "flow.tensor.store")
def _insert(r: Reader) -> Value:
    element = r.value()
    r.expect("into" if r.name == "tensor.insert" else ",")
    into, at = r.value(), r.optional("[", Reader.value)
    return r.b.value(Insert(), element, _shaped(r, into), *at)


@reads("flow.tensor.load")
def _load(r: Reader) -> Value:
    source, at = r.value(), r.optional("[", Reader.value)
    return build.extract(r.b, _shaped(r, source), at)


@reads("flow.tensor.slice")
def _slice(r: Reader) -> Value:
    source, inner = r.value(), r.group("[")
    offsets = inner.values()
    shape = sizes_of(inner.expect("for").values())
    inner.finish()
    type = conversion(r, source, "->")
    r.dims()
    return r.result(build.extract_slice(r.b, source, sizes_of(offsets), shape), type)


@reads("flow.tensor.update")
def _update(r: Reader) -> Value:
    update, into = r.value(), r.expect(",").value()
    offsets = sizes_of(r.optional("[", Reader.value))
    _shaped(r, update)
    r.expect("->")
    if r.sees("VALUE"):
        r.value()
        r.expect("as")
    r.check(into, r.tensor_type())
    r.dims()
    return build.insert_slice(r.b, update, into, offsets)


@reads(
    "flow.tensor.tie_shape", "flow.tensor.clone", "flow.tensor.transfer", "flow.tensor.barrier",
    "iree_tensor_ext.compute_barrier.start", "iree_tensor_ext.compute_barrier.end",
    "flow.tensor.encode",
)  # fmt: skip
def _unchanged(r: Reader) -> Value:
    """These say where a tensor lives or what its sizes are, which is known already."""
    source = _shaped(r, r.value())
    if r.accept("to") or r.accept("on"):
        r.attribute()
    elif r.accept("->") and (encoding := r.tensor_type().encoding):
        source = r.b.value(SetEncoding(encoding), source)
    r.dims()
    return source


@reads("tensor.bitcast", "flow.tensor.bitcast", "iree_tensor_ext.bitcast")
def _bitcast(r: Reader) -> Value:
    b, source = r.b, r.value()
    type = conversion(r, source, "to", "->")
    old, to = tensor_of(source).element, type.element
    shape = source.shape if r.name == "tensor.bitcast" else shape_of(r, type, r.dims())
    count = index.product(source.shape)
    change = count * old.bits - index.product(shape) * to.bits
    require(not isinstance(change, int) or not change, "the number of bits changes")
    is_regrouped = old.bits != to.bits or "complex" in (old.kind, to.kind)
    x = Tensor(b, source)
    result = reinterpreted(x.reshape([count]) if is_regrouped else x, to).value
    return r.result(build.reshape(b, result, shape), type)
