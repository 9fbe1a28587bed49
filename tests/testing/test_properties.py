"""Random programs: passes keep their meaning, compiled code agrees, and wrong answers are seen."""

import os
import signal
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings

import ircomp
from ircomp import pipeline
from ircomp.cli import main
from ircomp.passes.fuse_elementwise import fuse_elementwise
from ircomp.testing import Case, campaign, check_pass, programs
from ircomp.testing.checks import isolated

SUM = """
func.func @main(%a: tensor<4x50xf32>, %b: tensor<50x3xf32>, %c: tensor<4x3xf32>) -> tensor<4x3xf32> {
  %p = linalg.matmul ins(%a, %b : tensor<4x50xf32>, tensor<50x3xf32>) outs(%c : tensor<4x3xf32>) -> tensor<4x3xf32>
  %k = arith.constant dense<1.0> : tensor<4x3xf32>
  %r = arith.mulf %p, %k : tensor<4x3xf32>
  return %r : tensor<4x3xf32>
}"""


def sum_case():
    rng = np.random.default_rng(0)
    arrays = (rng.standard_normal(shape, np.float32) for shape in ((4, 50), (50, 3), (4, 3)))
    return Case(ircomp.parse(SUM), tuple(arrays))


@settings(max_examples=30, derandomize=True, deadline=None, suppress_health_check=list(HealthCheck))
@given(programs())
def test_a_pass_is_fuzzed_in_a_few_lines(case):
    check_pass(fuse_elementwise, case, after="normalize")


@pytest.mark.parametrize("seed", range(20))
def test_compiled_equals_interpreted(seed):
    assert campaign.random_trial(seed).fault() == ""


def test_the_tolerance_allows_rounding_and_little_more():
    check_pass(lambda _: ircomp.parse(SUM.replace("1.0", "1.000001")), sum_case())
    with pytest.raises(AssertionError, match="result 0 is wrong"):
        check_pass(lambda _: ircomp.parse(SUM.replace("1.0", "1.001")), sum_case())


def test_a_nan_that_rounding_can_decide_is_not_compared():
    text = """func.func @main(%x: f32, %y: f32) -> f32 {
      %sum = arith.addf %x, %y : f32
      %rest = arith.subf %sum, %x : f32
      %angle = math.asin %rest : f32
      return %angle : f32
    }"""
    # The rest is 2, give or take 4: both ends of that are outside the domain of asin.
    case = Case(ircomp.parse(text), (np.float32(2**24), np.float32(2)))
    assert check_pass(lambda _: ircomp.parse(text.replace("%sum, %x", "%sum, %sum")), case)


def test_a_crash_is_a_report():
    assert "SIGKILL" in isolated(lambda: os.kill(os.getpid(), signal.SIGKILL))


@pytest.fixture
def faulty_pass(monkeypatch):
    """After it, every product of floats is a sum."""

    def run(module, target):
        return ircomp.parse(str(module).replace("arith.mulf", "arith.addf"))

    wrong = pipeline.Pass("wrong", "", run)
    monkeypatch.setattr(pipeline, "PORTABLE_PASSES", [wrong, *pipeline.PORTABLE_PASSES])


def test_a_failure_shrinks_to_the_op_at_fault(faulty_pass):
    trial = replace(campaign.random_trial(0), case=sum_case())
    smaller, fault = campaign.shrunk(trial, trial.fault(), seconds=60)
    assert "after wrong" in fault
    assert "linalg.matmul" not in str(smaller.case.module)


def test_the_command_keeps_the_failing_program(faulty_pass, monkeypatch, tmp_path, capsys):
    trial = replace(campaign.random_trial(0), case=sum_case())
    monkeypatch.setattr(campaign, "random_trial", lambda seed: trial)
    assert main(["fuzz", "--minutes", "0.00001", "--seed", "7", "--output", str(tmp_path)]) == 1
    assert "tried 1 programs, of which 1 failed" in capsys.readouterr().out
    arguments = map(np.load, sorted(tmp_path.glob("fuzz-7.*.npy")))
    assert ircomp.interpret(ircomp.read(tmp_path / "fuzz-7.ir"))["main"](*arguments).shape == (4, 3)
