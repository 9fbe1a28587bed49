"""Random ops draw new numbers everywhere, unless something seeds them."""

import os
import pickle

import numpy as np
import onnx
import pytest
from commands import command, output
from onnx_models import model_of, node
from test_runtime import in_child

import ircomp

X = np.zeros(64, np.float32)
ENGINES = pytest.mark.parametrize("engine", [ircomp.compile, ircomp.interpret])


def noise(**attributes):
    return model_of([node("RandomUniformLike", "x", "y", **attributes)], {"x": X}, ["y"])


def are_unrelated(*draws):
    """A counter that starts a few places on would repeat most numbers."""
    return len(np.unique(draws)) > X.size * (len(draws) - 0.2)


@ENGINES
def test_without_a_seed_no_call_context_copy_or_child_repeats_another(engine):
    program = engine(noise())
    first, (receiving, sending) = program["main"](X), os.pipe()
    assert in_child(lambda: os.write(sending, program["main"](X).tobytes())) == 0
    draws = [first, np.frombuffer(os.read(receiving, X.nbytes), X.dtype), program["main"](X)]
    os.close(receiving), os.close(sending)
    program.reset()
    others = program, program.context(), pickle.loads(pickle.dumps(program))
    assert are_unrelated(*draws, *(other["main"](X) for other in others))


def test_a_seed_gives_one_sequence(tmp_path):
    program = ircomp.compile(noise(), seed=0, cache=tmp_path)
    first, second = program["main"](X), program["main"](X)
    other = ircomp.compile(noise(), seed=1, cache=tmp_path)["main"](X)
    assert are_unrelated(first, second, other, ircomp.interpret(noise(), seed=-1)["main"](X))
    program.reset()
    for again in program, program.context(), ircomp.interpret(noise(), seed=np.int64(0)):
        assert np.array_equal([again["main"](X), again["main"](X)], [first, second])
    with pytest.raises(ircomp.Error, match="seed must be an integer"):
        ircomp.interpret(noise(), seed="7")


@ENGINES
@pytest.mark.parametrize("seed", [0.0, 3.0])
def test_a_nodes_own_seed_holds(engine, seed):
    program = engine(noise(seed=seed))
    assert np.array_equal(program["main"](X), program.context()["main"](X))


def test_commands_take_a_seed_also_for_printed_text(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(noise(), "m.onnx")
    (tmp_path / "late.ir").write_text(output("opt", "m.onnx"))
    (tmp_path / "seeded.ir").write_text(output("opt", "m.onnx", "--seed", 5, "--passes", ""))
    expected = output("run", "m.onnx", "--seed", 5, "--interpret")
    assert output("run", "late.ir", "--seed", 5) == output("run", "seeded.ir") == expected
    assert output("run", "late.ir") != output("run", "late.ir")
    output("compile", "m.onnx", "--seed", 5, "-o", "m.so")
    assert output("run", "m.so") == expected
    assert "compiled already" in command("run", "m.so", "--seed", 0).err
    assert "agrees" in output("check", "late.ir")
    assert "DIFFERS" not in output("repl", "m.onnx", stdin="until plan-memory\nrun\n")
