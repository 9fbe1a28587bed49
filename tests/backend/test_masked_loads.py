"""LLVM's code for a masked load reads nothing but the enabled lanes."""

import ctypes

import llvmlite.binding as llvm
import numpy as np
import pytest

from ircomp.backend.llvm.code import Code, Operand
from ircomp.backend.llvm.machine_code import optimized_text
from ircomp.backend.llvm.masked_loads import masked_load
from ircomp.targets import host_target
from ircomp.testing.checks import guarded, isolated

DTYPES = {"float": np.float32, "double": np.float64}


def loading(scalar, lanes, count, is_guarded, declarations):
    """A function that copies the first ``count`` lanes, and with a guard only those below its
    argument. As in generated code, lanes beyond the guard become something other than zero."""
    code = Code(host_target(), declarations)
    ramp = Operand("i32", f"<{', '.join(f'i32 {n}' for n in range(lanes))}>", lanes)
    limit = code.splat(Operand("i32", "%limit" if is_guarded else str(lanes)), lanes)
    guard = code.binary("icmp slt", ramp, limit)
    mask = code.binary("and", guard, code.binary("icmp slt", ramp, count))
    loaded = masked_load(code, scalar, Operand("ptr", "%x"), mask)
    others = Operand(scalar, f"splat ({scalar} -1.0)", lanes)
    code.store(code.select(guard, loaded, others), Operand("ptr", "%y"))
    return f"define void @first{count}(ptr %x, ptr %y, i32 %limit) {{\n{code.text()}\nret void\n}}"


@pytest.mark.parametrize("is_guarded", [False, True])
@pytest.mark.parametrize("lanes", [2, 4, 8, 16, 32])
@pytest.mark.parametrize("scalar", DTYPES)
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

    def run():
        for count in range(1, lanes + 1):
            copy = prototype(engine.get_function_address(f"first{count}"))
            for limit in (count // 2, lanes) if is_guarded else (lanes,):
                x = guarded(np.arange(1, 1 + min(count, limit), dtype=DTYPES[scalar]), at_end=True)
                y = np.empty(lanes, x.dtype)
                copy(x.ctypes.data, y.ctypes.data, limit)
                assert y.tolist() == [*x, *[0] * (limit - len(x)), *[-1] * (lanes - limit)]

    assert isolated(run) == ""
