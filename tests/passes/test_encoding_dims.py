"""The dynamic dims that IREE wants on the ops that set and unset encodings."""

import re

import pytest
from iree_tools import iree_opt
from sketch import Sketch

import ircomp
from ircomp.interp import Interpreted
from ircomp.interp.machine import Machine


def two_products():
    s = Sketch()
    x, y, z = (s.input(*shape, dynamic=True) for shape in [(3, 5), (5, 7), (7, 9)])
    return s.returns(s.matmul(s.matmul(x, y), z))


def printed_dims(s, text):
    """The numbers that each op's `encoding_dims` are for the sketch's inputs."""
    lists = re.findall(r"encoding_dims\{(.*?)\}", text)
    assert len(lists) == text.count("set_encoding ")
    seen = {}

    def observe(op, operands, results):
        seen.update((f"%{v.name}", x) for v, x in zip(op.results, results))
        if op.kind.name.endswith("set_encoding"):
            found.append([int(seen[name]) for name in lists[len(found)].split(", ")])

    found = []
    body = ircomp.parse(text).functions[0].body
    Machine(observe=observe).block(body, [x.data for x in s.inputs])
    return found


def test_each_op_gives_the_extents_of_its_own_contraction():
    s = two_products()
    assert printed_dims(s, str(s.after("set-encoding"))) == [[3, 7, 5]] * 4 + [[3, 9, 7]] * 4


@pytest.mark.parametrize("last", ["propagate-encodings", "hoist-encodings", "fuse-encodings"])
def test_moved_encodings_keep_a_dim_for_each_dynamic_loop(last):
    s = two_products()
    assert {len(dims) for dims in printed_dims(s, str(s.after(until=last)))} == {3}


@pytest.mark.parametrize("last", ["set-encoding", "fuse-encodings"])
def test_iree_accepts_the_text(last):
    assert "encoding_dims" in iree_opt(str(two_products().after(until=last)))


def test_text_without_the_dims_is_still_read():
    s = two_products()
    text = str(s.after("set-encoding"))
    old, count = re.subn(r"(unset_encoding .*>)\{.*\}", r"\1", text)
    assert count == 2
    s.assert_computed_by(Interpreted(ircomp.parse(re.sub(r" encoding_dims\{.*?\}", "", old))))
