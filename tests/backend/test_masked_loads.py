"""LLVM's code for a masked load reads nothing but the enabled lanes."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest

from ircomp.backend.llvm.code import Code, Operand, bits_of, literal
from ircomp.backend.llvm.machine_code import optimized_text
from ircomp.backend.llvm.masked_loads import masked_load
from ircomp.targets import host_target
from ircomp.testing.checks import guarded, isolated


def loading(scalar, lanes, count, is_guarded, declarations):
    """A function that copies the first ``count`` lanes, and with a guard only those below its
    argument. As in generated code, lanes beyond the guard become something other than zero."""
    code = Code(host_target(), declarations)
    ramp = Operand("i32", f"<{', '.join(f'i32 {n}' for n in range(lanes))}>", lanes)
    limit = code.splat(Operand("i32", "%limit" if is_guarded else str(lanes)), lanes)
    guard = code.binary("icmp slt", ramp, limit)
    mask = code.binary("and", guard, code.binary("icmp slt", ramp, count))
    loaded = masked_load(code, scalar, Operand("ptr", "%x"), mask)
    others = code.cast("bitcast", literal(f"i{bits_of(scalar)}", -1, lanes), scalar)
    code.store(code.select(guard, loaded, others), Operand("ptr", "%y"))
    return f"define void @first{count}(ptr %x, ptr %y, i32 %limit) {{\n{code.text()}\nret void\n}}"


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("lanes", [2, 4, 32])
@pytest.mark.parametrize("scalar", ["i16", "float", "double", "i128"])
def test_the_first_lanes_may_end_a_page(scalar, lanes, is_guarded):
    target, declarations = host_target(), {}
    functions = [loading(scalar, lanes, n, is_guarded, declarations) for n in range(1, lanes + 1)]
    triple = llvm.get_process_triple()
    text = optimized_text("\n".join([*functions, *declarations.values()]), triple)
    features = ",".join(f"+{feature}" for feature in target.features)
    machine = llvm.Target.from_triple(triple).create_target_machine(features=features)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(text), machine)
    engine.finalize_object()
    prototype = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int32)
    size = bits_of(scalar) // 8

    def run():
        for count in range(1, lanes + 1):
            copy = prototype(engine.get_function_address(f"first{count}"))
            for limit in (count // 2, lanes) if is_guarded else (lanes,):
                read = min(count, limit)
                x = guarded(np.arange(read * size).astype(np.uint8), at_end=True)
                y = np.empty(lanes * size, np.uint8)
                copy(x.ctypes.data, y.ctypes.data, limit)
                rest = [0] * (limit - read) * size + [255] * (lanes - limit) * size
                assert y.tolist() == [*x, *rest]

    assert isolated(run) == ""
