"""Readers for the core ops: those that the printer writes."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from ircomp.frontends.mlir.cursor import Cursor, DialectAttribute, Rounding
from ircomp.frontends.mlir.reader import Reader, reads
from ircomp.ir import I1, INDEX, AffineMap, Block, Size, TensorType, Type, Value, index
from ircomp.ir.machine_integers import with_quotients_cancelled
from ircomp.ops import build, movement
from ircomp.ops.builder import Builder, require, sizes_of, tensor_of
from ircomp.ops.control import Assert, Call, Dispatch, For, If, While
from ircomp.ops.encoding import SetEncoding, SizeOf, UnsetEncoding
from ircomp.ops.scalar import PREDICATES, SIGNATURES, AffineApply, Constant, Poison, Scalar
from ircomp.ops.scan import Scan
from ircomp.ops.structured import LoopIndex
from ircomp.ops.tensor import Barrier, Dim, Empty, Extract, FromElements, Parameter

# Scalars


def constant_kind(r: Reader) -> Constant | Parameter:
    r.attributes()
    if r.sees("HASH") and r.items[r.position].text.endswith(".parameter.named"):
        named: DialectAttribute = r.attribute()
        inner = r.nested(named.contents or r.parent)
        first = inner.string()
        scope, key = (first, inner.string()) if inner.accept("::") else ("", first)
        return Parameter(scope, key, r.expect(":").tensor_type())
    return Constant(*r.literal())


@reads("arith.constant", "flow.tensor.constant")
def read_constant(r: Reader) -> Value:
    return r.b.value(constant_kind(r))


@reads("ub.poison")
def _poison(r: Reader) -> Value:
    type = r.expect(":").type()
    value = r.b.value(Poison(type.element))
    return build.fill(r.b, value, empty_of(r, type, [])) if isinstance(type, TensorType) else value


def apply_scalar(b: Builder, kind: Scalar, operands: Sequence[Value]) -> Value:
    """A scalar op, which on tensors applies to each element."""
    if not any(value.is_tensor for value in operands):
        return b.value(kind, *operands)
    element = kind.result_type([value.element for value in operands])
    return build.elementwise(b, operands, element, lambda *args: b.value(kind, *args))


def skip_flags(r: Reader) -> None:
    """Flags such as ``overflow<nsw>`` only permit shortcuts, so they can be ignored."""
    while r.sees("fastmath", "overflow", "exact", "nneg", "to_nearest_even"):
        r.take()
        r.accept("<")
    if r.sees("downward", "upward", "toward_zero", "to_nearest_away"):
        raise r.error(f"unsupported rounding mode {r.items[r.position].text}")
    r.attributes()


@reads(*SIGNATURES)
def _scalar(r: Reader) -> Value:
    predicate = None
    if r.name in PREDICATES:
        predicate = r.string() if r.sees("STRING") else r.word()
        r.expect(",")
    operands = r.values()
    require(operands, f"{r.name} needs operands")
    skip_flags(r)
    types = r.expect(":").separated(Cursor.type)
    to = r.expect("to").type().element if SIGNATURES[r.name][-1].isupper() else None
    result = apply_scalar(r.b, Scalar(r.name, to, predicate), operands)
    stated = {"complex.create": [result], "math.fpowi": operands}.get(r.name, operands[-1:])
    r.check_all(stated, types[-len(stated) :])
    return result


def map_operands(r: Reader) -> tuple[AffineMap, list[Value]]:
    """``#map(%d0)[%s0]``."""
    map = r.field({"map": r.attribute()}, "map", AffineMap)
    return map, r.listed("(", Reader.value) + r.optional("[", Reader.value)


@reads("affine.apply")
def _affine_apply(r: Reader) -> Value:
    map, operands = map_operands(r)
    return r.b.value(AffineApply(map), *operands)


# The structured op


@reads("linalg.index")
def _index(r: Reader) -> Value:
    require(r.scope.notes.get("has loops"), "linalg.index must be in the body of a linalg op")
    loop = r.integer()
    r.expect(":", "index")
    return r.b.value(LoopIndex(loop))


# Tensors


def empty_of(r: Reader, type: TensorType, dynamic: Sequence[Value]) -> Value:
    return r.b.value(Empty(type.element, type.encoding), *r.extents(type, dynamic))


def colon_tensor(r: Reader) -> TensorType:
    return tensor_of(Value(r.expect(":").type()))


def conversion(r: Reader, source: Value, *keywords: str) -> TensorType:
    """``: A to B``, where A is the type of ``source``. Returns B."""
    r.stated(source)
    r.dims()
    if not any(r.accept(keyword) for keyword in keywords):
        raise r.unexpected(f"'{keywords[0]}'")
    return r.tensor_type()


@reads("tensor.empty")
def _empty(r: Reader) -> Value:
    dynamic = r.listed("(", Reader.value)
    return empty_of(r, colon_tensor(r), dynamic)


def dim_of(b: Builder, source: Value, axis: Value) -> Value:
    if isinstance(axis.size, int):
        return b.value(Dim(), source, axis)
    extents = [build.index_value(b, extent) for extent in tensor_of(source).shape]
    listed = b.value(FromElements(TensorType((len(extents),), INDEX)), *extents)
    return build.extract(b, listed, [axis])


@reads("tensor.dim")
def _dim(r: Reader) -> Value:
    source, axis = r.value(), r.expect(",").value()
    return dim_of(r.b, r.stated(source), axis)


@reads("tensor.extract")
def _extract(r: Reader) -> Value:
    source, at = r.value(), r.listed("[", Reader.value)
    return r.b.value(Extract(), r.stated(source), *at)


@reads("tensor.from_elements")
def _from_elements(r: Reader) -> Value:
    elements = r.values()
    buffers = r.field(r.attributes(), "ircomp.buffers", [int], None)
    return r.b.value(FromElements(colon_tensor(r), buffers), *elements)


@reads("util.optimization_barrier", "util.do_not_optimize")
def _barrier(r: Reader) -> list[Value]:
    return [r.b.value(Barrier(), value) for value in r.typed_values()]


@reads("ircomp.scan")
def _scan(r: Reader) -> Value:
    kind = Scan(r.string(), r.expect("dimension").enclosed("(", Cursor.integer))
    terms = r.typed_values()
    require(len(terms) == 1, "expected one operand")
    return r.b.value(kind, *terms)


# Data movement


def _cancelled(r: Reader, extents: Sequence[Value]) -> list[Value]:
    sizes = with_quotients_cancelled(sizes_of(extents))
    return [x if x.size == n else build.index_value(r.b, n) for x, n in zip(extents, sizes)]


@reads("flow.tensor.reshape")
def _reshape(r: Reader) -> Value:
    source = r.value()
    type = conversion(r, source, "->")
    extents = _cancelled(r, r.extents(type, r.dims()))
    return r.check(r.b.value(movement.Reshape(), source, *extents), type)


def _expanded_sizes(source: Value, groups: Sequence[Sequence[int]], type: TensorType) -> list[Size]:
    """Older text has no ``output_shape``, and a group's dynamic extent is then a quotient."""
    shape = list(type.shape)
    for group, whole in zip(groups, source.shape):
        require(all(0 <= axis < len(shape) for axis in group), "no such dimension")
        known = index.product(shape[a] for a in group if isinstance(shape[a], int))
        unknown = [axis for axis in group if not isinstance(shape[axis], int)]
        require(len(unknown) < 2, "output_shape is needed for two dynamic extents in a group")
        for axis in unknown:
            shape[axis] = whole // known if known != 0 else 0
    listed = {axis for group in groups[: len(source.shape)] for axis in group}
    require(all(isinstance(n, int) or a in listed for a, n in enumerate(shape)), "bad groups")
    return shape


@reads("tensor.expand_shape", "tensor.collapse_shape")
def _regroup(r: Reader) -> Value:
    source = r.value()
    groups = tuple(r.listed("[", Cursor.integers))
    extents = r.mixed() if r.accept("output_shape") else None
    type = conversion(r, source, "into")
    if r.name == "tensor.collapse_shape":
        return r.result(r.b.value(movement.CollapseShape(groups), source), type)
    if extents is None:
        extents = build.sizes(r.b, _expanded_sizes(source, groups, type))
    extents = _cancelled(r, extents)
    return r.result(r.b.value(movement.ExpandShape(groups), source, *extents), type)


def dropped_axes(sizes: Sequence[Value], small: Type) -> tuple[int, ...]:
    """Which unit sizes a rank-reducing slice leaves out. As far as possible, literal sizes go with
    static extents and the others with dynamic ones."""
    # For each count of extents matched so far, the way there with the fewest unlike pairs.
    ways: dict[int, tuple[int, tuple[int, ...]]] = {0: (0, ())}
    for axis, size in enumerate(sizes):
        steps = []
        for n, (unlike, dropped) in ways.items():
            if size.is_literal and size.size == 1:
                steps.append((n, (unlike, (*dropped, axis))))
            for extent in small.shape[n : n + 1]:
                static = isinstance(extent, int)
                if size.size == extent:
                    steps.append((n + 1, (unlike, dropped)))
                elif not (static and isinstance(size.size, int)):
                    steps.append((n + 1, (unlike + int(size.is_literal != static), dropped)))
        ways = dict(sorted(steps, key=lambda step: -step[1][0]))
    require(len(small.shape) in ways, f"the slice's sizes do not give {small}")
    return ways[len(small.shape)][1]


@reads("tensor.extract_slice")
def _extract_slice(r: Reader) -> Value:
    source = r.value()
    offsets = r.mixed()
    sizes = r.mixed()
    strides = r.mixed()
    type = conversion(r, source, "to")
    kind = movement.ExtractSlice(dropped_axes(sizes, type))
    return r.result(r.b.value(kind, source, *offsets, *sizes, *strides), type)


@reads("tensor.insert_slice")
def _insert_slice(r: Reader) -> Value:
    return insert_slice_into(r, r.value(), r.expect("into").value())


def insert_slice_into(r: Reader, small: Value, large: Value) -> Value:
    offsets, sizes, strides = r.mixed(), r.mixed(), r.mixed()
    r.check(large, conversion(r, small, "into"))
    kind = movement.InsertSlice(dropped_axes(sizes, small.type))
    return r.b.value(kind, small, large, *offsets, *sizes, *strides)


def pad_with_region(
    b: Builder, source: Value, low: Sequence[Value], high: Sequence[Value], body: Block
) -> Value:
    require(len(body.results) == 1, "its region must yield one value")
    require(len(body.args) == len(low) == len(high), "expected an index for each dimension")
    used = {value for op in body.ops for value in op.inputs} | set(body.results)
    if used.isdisjoint(body.args):
        return b.value(movement.Pad(), source, *b.inline(body, body.args), *low, *high)
    shape = [a.size + n + z.size for a, n, z in zip(low, source.shape, high)]
    border = build.generate(b, shape, source.element, lambda *at: b.inline(body, at)[0])
    return build.insert_slice(b, source, border, [amount.size for amount in low])


@reads("tensor.pad")
def _pad(r: Reader) -> Value:
    source = r.value()
    r.accept("nofold")
    low, high = r.expect("low").mixed(), r.expect("high").mixed()
    padded = pad_with_region(r.b, source, low, high, r.region())
    return r.result(padded, conversion(r, source, "to"))


@reads("tensor.concat")
def _concat(r: Reader) -> list[Value]:
    axis = r.expect("dim").enclosed("(", Cursor.integer)
    operands = r.values()
    outputs = r.signature(operands)
    return r.results(r.b.add(movement.Concat(axis), operands), outputs)


@reads("linalg.pack", "linalg.unpack", "tensor.pack", "tensor.unpack")
def _pack(r: Reader) -> Value:
    source, padding = r.value(), r.operands("padding_value")
    outer = r.integers() if r.accept("outer_dims_perm", "=") else ()
    inner = r.expect("inner_dims_pos", "=").integers()
    tiles = r.expect("inner_tiles", "=").mixed()
    destination = r.expect("into").value()
    type = conversion(r, source, "->")
    packs = r.name.endswith(".pack")
    require(len(tiles) == len(inner), "expected a tile for each position")
    require(len(padding) <= (1 if packs else 0), "unexpected padding_value")
    outer = outer or tuple(range(len((source if packs else destination).shape)))
    kind = movement.Pack(inner, outer) if packs else movement.Unpack(inner, outer)
    return r.result(r.b.value(kind, source, destination, *tiles, *padding), type)


# Encodings


@reads("iree_encoding.set_encoding", "iree_linalg_ext.set_encoding")
@reads("iree_encoding.unset_encoding", "iree_linalg_ext.unset_encoding")
def _change_encoding(r: Reader) -> Value:
    source = r.value()
    if r.accept("encoding_dims"):
        r.dims()
    type = conversion(r, source, "->")
    r.dims()
    kind = SetEncoding(type.encoding) if type.encoding else UnsetEncoding()
    return r.result(r.b.value(kind, source), type)


@reads("stream.tensor.sizeof")
def _sizeof(r: Reader) -> Value:
    if r.accept("on"):
        r.take("(")
    type = r.tensor_type()
    extents = r.extents(type, r.dims())
    encoding = type.encoding
    rounding = r.attributes().get("encoding.round_dims_to")
    if encoding and isinstance(rounding, Rounding) and encoding.round_dims_to is None:
        encoding = replace(encoding, round_dims_to=rounding.multiples)
    return r.stated(r.b.value(SizeOf(type.element, encoding), *extents))


# Control


def _assignment(r: Reader) -> tuple[str, Value]:
    return r.take("VALUE", "a value such as %x").text[1:], r.expect("=").value()


def carried_values(r: Reader, keyword: str) -> tuple[list[Value], list[tuple[str, Type]]]:
    """``keyword(%x = %first) -> (T)``: the first values, and the arguments of the loop's body."""
    carried = r.listed("(", _assignment) if r.accept(keyword) else []
    types = r.arrow_types()
    inits = r.check_all([value for _, value in carried], types)
    return inits, [(name, type) for (name, _), type in zip(carried, types)]


@reads("scf.for")
def _for(r: Reader) -> Sequence[Value]:
    require(not r.sees("unsigned"), "unsupported unsigned bounds")
    counter, low = _assignment(r)
    high = r.expect("to").value()
    step = r.expect("step").value()
    inits, carried = carried_values(r, "iter_args")
    body = r.region([(counter, r.type() if r.accept(":") else INDEX), *carried])
    return r.b.add(For(), [low, high, step, *inits], [body])


def branches(r: Reader, condition: Value) -> Sequence[Value]:
    types, then = r.arrow_types(), r.region()
    otherwise = r.region() if r.accept("else") else Block((), (), ())
    return r.results(r.b.add(If(), [condition], [then, otherwise]), types)


@reads("scf.if")
def _if(r: Reader) -> Sequence[Value]:
    return branches(r, r.check(r.value(), I1))


@reads("scf.while")
def _while(r: Reader) -> Sequence[Value]:
    carried = r.optional("(", _assignment)
    inputs = r.expect(":").listed("(", Cursor.type)
    outputs = r.expect("->").types()
    inits = r.check_all([value for _, value in carried], inputs)
    before = r.region(list(zip((name for name, _ in carried), inputs)))
    return r.results(r.b.add(While(), inits, [before, r.expect("do").region()]), outputs)


@reads("func.call", "call", "util.call")
def _call(r: Reader) -> Sequence[Value]:
    callee = r.scope.function(r.symbol())
    operands = r.listed("(", Reader.value)
    outputs = r.signature(operands)
    return r.results(r.b.add(Call.of(callee), operands), outputs)


@reads("cf.assert")
def _assert(r: Reader) -> Sequence[Value]:
    condition, message = r.value(), r.expect(",").string()
    return r.b.add(Assert(message), [condition])


@reads("flow.dispatch.region")
def _dispatch(r: Reader) -> Sequence[Value]:
    r.optional("[", Reader.size)

    def shaped(inner: Reader) -> tuple[Type, list[Value]]:
        type = inner.type()
        return type, inner.extents(type, inner.dims())

    results = r.listed("(", shaped) if r.accept("->") else []
    attributes = r.nested(r.take("{")).fields() if r.accept("attributes") else {}
    buffers = r.field(attributes, "ircomp.buffers", [int], None)
    body = r.region()
    if r.accept("count"):
        r.skip_rest()  # How many workgroups to launch is decided afresh.
    r.check_all(body.results, [type for type, _ in results])

    def as_declared() -> list[Value]:
        """Extents that are computed inside mean nothing outside."""
        return [
            build.reshape(r.b, v, sizes_of(sizes)) if build.sized_by(v, body.ops) else v
            for v, (_, sizes) in zip(body.results, results)
        ]

    tail = r.b.block([], as_declared)
    body = Block(body.args, body.ops + tail.ops, tail.results)
    return r.b.add(Dispatch(buffers), [size for _, sizes in results for size in sizes], [body])
