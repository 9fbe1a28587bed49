"""What Python may pass to a function."""

import ctypes

import ml_dtypes
import numpy as np
import pytest
from handwritten import handwritten

import ircomp
from ircomp import Error
from ircomp.backend.library import jit
from ircomp.dtypes import DTYPES
from ircomp.runtime import foreign
from ircomp.runtime.signature import Port, Signature, as_returned, checked_arguments

X = np.arange(12, dtype=np.float32)


class Exported:
    """Speaks DLPack and nothing else. ``code`` overrides the kind of its elements, or as a tuple
    their kind, bits and lanes."""

    def __init__(self, array, code=None, versioned=True):
        self.array, self.code, self.versioned = array, code, versioned

    def __dlpack__(self, **options):
        if options and not self.versioned:
            raise TypeError("unexpected keyword")
        capsule = self.array.__dlpack__(**options)
        if self.code:
            name = foreign._capsule_name(capsule)
            tensor = foreign._capsule_pointer(capsule, name) + 32 * name.endswith(b"versioned")
            fields = bytes(np.uint8(self.code).flat)
            ctypes.memmove(tensor + 20, fields, len(fields))
        return capsule


def checked(element, dtype, given, shape=None):
    port = Port("x", element, dtype, shape or (), shape is not None)
    return checked_arguments(Signature("f", (port,), ()), [given])[0]


@pytest.fixture(scope="module")
def scale():
    return jit(handwritten(), 1)["scale"]


def test_any_layout_of_an_array(scale):
    unaligned = np.frombuffer(b"\0" + X.tobytes(), np.float32, offset=1)
    read_only = np.frombuffer(X.tobytes(), np.float32)
    broadcast = np.broadcast_to(np.float32(3), 5)
    for x in (X[::-2], unaligned, read_only, broadcast, X.astype(">f4"), np.ma.array(X)):
        assert scale(x).tolist() == (2 * x).tolist()
    assert np.array_equal(scale(Exported(X[::3])), 2 * X[::3])


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((), "takes 1 arguments, not 0"),
        ((X, X), "takes 1 arguments, not 2"),
        ((X.astype(float),), r"argument 0 \(%x\) of @scale must be tensor<\?xf32>, not float64"),
        ((X.reshape(3, 4),), r"not of shape \(3, 4\)"),
        ((None,), "not NoneType"),
        (([[1], [1, 2]],), "not a list that cannot be read"),
        ((np.broadcast_to(np.float32(1), 2**50),), "out of memory"),
    ],
)
def test_wrong_arguments(scale, given, message):
    scale(X)
    with pytest.raises(Error, match=message):
        scale(*given)


@pytest.mark.parametrize("versioned", [False, True])
def test_dlpack_is_not_copied(versioned):
    assert np.shares_memory(checked("f32", "float32", Exported(X, None, versioned), (12,)), X)
    halves = X.astype(ml_dtypes.bfloat16)
    seen = checked("bf16", "bfloat16", Exported(halves.view(np.uint16), 4, versioned), (12,))
    assert np.shares_memory(seen, halves) and np.array_equal(seen, halves)


@pytest.mark.parametrize(
    ("element", "dtype", "code"),
    [
        ("f8E3M4", "float8_e3m4", 7),
        ("f8E4M3", "float8_e4m3", 8),
        ("f8E4M3B11FNUZ", "float8_e4m3b11fnuz", 9),
        ("f8E4M3FN", "float8_e4m3fn", 10),
        ("f8E4M3FNUZ", "float8_e4m3fnuz", 11),
        ("f8E5M2", "float8_e5m2", 12),
        ("f8E5M2FNUZ", "float8_e5m2fnuz", 13),
        ("f8E8M0FNU", "float8_e8m0fnu", 14),
    ],
)
def test_dlpack_has_floats_of_a_byte(element, dtype, code):
    x = np.array([0.5, 1, 4], getattr(ml_dtypes, dtype))
    seen = checked(element, dtype, Exported(x.view(np.uint8), code), (3,))
    assert np.shares_memory(seen, x) and seen.tolist() == [0.5, 1, 4]
    with pytest.raises(Error, match=f"not {dtype}"):
        checked("i8", "int8", Exported(x.view(np.uint8), code), (3,))


def test_dlpack_has_pairs_of_four_bit_floats():
    pairs = Exported(np.uint8([[0x21, 0xF4]]), (17, 4, 2))
    assert checked("f4E2M1FN", "float4_e2m1fn", pairs, (1, 4)).tolist() == [[0.5, 1, 2, -6]]


@pytest.mark.parametrize(
    ("element", "dtype", "given", "held"),
    [
        ("i8", "int8", -128, -128),
        ("i8", "int8", 255, -1),
        ("i4", "int8", 15, -1),
        ("index", "int64", 2**64 - 2, -2),
        ("i1", "bool", True, True),
        ("i1", "bool", 0, False),
        ("f32", "float32", 2**70, 2.0**70),
        ("f16", "float16", -np.inf, -np.inf),
        ("bf16", "bfloat16", 1.5, 1.5),
        ("complex<f32>", "complex64", 1j, 1j),
    ],
)
def test_python_numbers(element, dtype, given, held):
    array = checked(element, dtype, given)
    assert (array.dtype.name, array.shape, array.item()) == (dtype, (), held)


@pytest.mark.parametrize(
    ("element", "dtype", "given"),
    [
        ("i8", "int8", 256),
        ("i8", "int8", -129),
        ("i4", "int8", 16),
        ("i1", "bool", 2),
        ("i64", "int64", 2**64),
        ("i32", "int32", 1.0),
        ("f16", "float16", 1e6),
        ("f64", "float64", 2**1024),
        ("f32", "float32", 1j),
        ("f32", "float32", "1"),
    ],
)
def test_python_numbers_that_do_not_fit(element, dtype, given):
    with pytest.raises(Error, match=f"must be {element}, not"):
        checked(element, dtype, given)


@pytest.mark.parametrize("shape", [(), (1,)])
@pytest.mark.parametrize("name", ["int4", "uint4", "int8", "uint8", "int64", "uint64"])
def test_numbers_keep_to_the_sign_that_a_model_states(name, shape):
    element, limits = name.replace("int", "i"), ml_dtypes.iinfo(name)
    port = Port("x", element, DTYPES[element], shape, is_tensor=True, has_sign=True)

    def taken(number):
        (array,) = checked_arguments(Signature("f", (port,), ()), [[number] if shape else number])
        return as_returned(port, array).item()

    assert [taken(limits.min), taken(limits.max)] == [limits.min, limits.max]
    for number in (limits.min - 1, limits.max + 1):
        with pytest.raises(Error, match=f"must be {port}, not"):
            taken(number)


def test_a_list_takes_the_type_of_its_argument():
    text = "func.func @main(%x: tensor<?x{0}>) -> tensor<?x{0}> {{ return %x : tensor<?x{0}> }}"
    integers, floats = (ircomp.interpret(ircomp.parse(text.format(t))) for t in ("i16", "f16"))
    assert integers["main"]([1, -2]).tolist() == [1, -2]
    assert integers["main"]([]).dtype == np.int16
    assert floats["main"]((1, 0.1)).tolist() == np.float16([1, 0.1]).tolist()
    for wrong, instead in ([1.5], "not float"), ([1 << 16], "outside its range"), (["1"], "list"):
        with pytest.raises(ircomp.Error, match=instead):
            integers["main"](wrong)
