"""torch.compile with ircomp as its backend, against eager PyTorch."""

import ctypes
import gc
import math
import os
import weakref
from unittest import mock

import numpy as np
import pytest

import ircomp
import ircomp.cache.modules
from ircomp.backend import blocks

torch = pytest.importorskip("torch")
nn, assert_close = torch.nn, torch.testing.assert_close
forward_ad = torch.autograd.forward_ad


@pytest.fixture(autouse=True)
def compilations(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    torch.compiler.reset()
    torch.manual_seed(0)
    spying = mock.patch("ircomp.torch_backend.runner.compiled", wraps=ircomp.cache.modules.compiled)
    with torch.no_grad(), spying as spy:
        yield spy


def compiled(model, **settings):
    return torch.compile(model, backend="ircomp", fullgraph=True, **settings)


def test_new_sizes_and_threads_compile_nothing(compilations, tmp_path):
    model = nn.LSTM(4, 5)
    fast, before = compiled(model), torch.get_num_threads()
    for steps in (3, 4, 5, 9):
        x = torch.randn(steps, 2, 4)
        assert_close(fast(x), model(x))
    assert compilations.call_count == 2
    from ircomp.torch_backend import runner

    try:
        torch.set_num_threads(before + 1)
        with mock.patch.object(runner, "Compiled", wraps=runner.Compiled) as made:
            assert_close(fast(x), model(x))
        assert made.call_args.args[1] == before + 1
    finally:
        torch.set_num_threads(before)
    assert len(list((tmp_path / "ircomp" / "compiled").iterdir())) == 2


def test_graphs_share_the_weights_that_have_not_changed():
    model = nn.Sequential(nn.Linear(512, 1024), nn.Linear(1024, 512))
    fast = compiled(model, options={"cache": None})
    with mock.patch.object(blocks, "Block", wraps=blocks.Block) as made:
        for step, rows in enumerate([5, 1, 7, 7]):
            if step == 3:
                model[1].weight[3, 4] += 1
            x = torch.randn(rows, 512)
            assert_close(fast(x), model(x))
    size = model[0].weight.nbytes
    assert [call.args[1] for call in made.call_args_list] == [2 * size, size]


CHANGES = {
    "in place": lambda model: model.weight.mul_(2),
    "one element, through .data": lambda model: model.weight.data[1, 2].fill_(7),
    "other memory": lambda model: setattr(model.weight, "data", torch.randn(3, 4)),
    "other parameter": lambda model: setattr(model, "weight", nn.Parameter(torch.randn(3, 4))),
    "loaded": lambda model: model.load_state_dict(nn.Linear(4, 3).state_dict()),
    "through NumPy": lambda model: model.bias.detach().numpy().fill(3),
}


def test_changed_weights_are_never_stale(compilations):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(model)
    for _ in range(2):
        assert_close(fast(x), model(x))
    model.weight.mul_(1)
    fast(x)
    assert compilations.call_count == 1
    for name, change in CHANGES.items():
        change(model)
        assert_close(fast(x), model(x), msg=name)
    for _ in range(6):  # Weights that keep changing become arguments.
        count = compilations.call_count
        model.weight += 1
        assert_close(fast(x), model(x))
    assert compilations.call_count == count


def mapped(x, folder):
    torch.save(x, folder / "weight.pt")
    return torch.load(folder / "weight.pt", mmap=True)


MEMORIES = {
    "own": lambda x, _: x,
    "NumPy's": lambda x, _: torch.from_numpy(x.numpy().copy()),
    "shared": lambda x, _: x.share_memory_(),
    "a checkpoint": mapped,
}


@pytest.mark.parametrize("has_kernel", [True, False])
@pytest.mark.parametrize("memory", MEMORIES)
def test_every_write_is_noticed(memory, has_kernel, tmp_path, monkeypatch):
    from ircomp.torch_backend import pages, weights

    if not has_kernel:
        monkeypatch.setattr(pages, "_kernel", lambda: None)
    x = MEMORIES[memory](torch.randn(20_000), tmp_path)
    pointer = (ctypes.c_float * len(x)).from_address(x.data_ptr())
    watches = [weights.Watch(x, pages.Mappings()) for _ in range(2)]

    def noticed():
        return [watch.has_changed(x, pages.Mappings()) for watch in watches]

    for way in (x, x.data, x.numpy(), np.from_dlpack(x), pointer):
        for place in (0, 9_000, -1):
            way[place] += 0
            assert noticed() == [False, False]
            way[place] += 1
            assert noticed() == [True, True]
    x[8_001:12_001:2] *= -1
    assert noticed() == [True, True]
    with open("/dev/zero", "rb", buffering=0) as zeros:
        zeros.readinto(x.numpy()[9_000:9_001])
    assert noticed() == [True, True]
    if not (child := os.fork()):
        pointer[9_000] = 3
        os._exit(int(noticed() != [True, True]))
    assert os.waitpid(child, 0)[1] == 0
    assert noticed() == [memory == "shared"] * 2


def test_frozen_weights_are_not_watched(compilations):
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    fast = compiled(model, options={"frozen": True})
    expected = model(x)
    for _ in range(2):
        assert_close(fast(x), expected)
        model.weight += 1
    assert compilations.call_count == 1


def test_weights_that_numpy_owns():
    model, x, held = nn.Linear(4, 3), torch.randn(2, 4), np.ones((3, 4), np.float32)
    model.weight.data = torch.from_numpy(held)
    fast = compiled(model)
    fast(x)
    held[1] = 5
    assert_close(fast(x), model(x))


def test_modules_of_one_class_keep_their_own_weights(compilations):
    with torch.inference_mode():
        models, x = [nn.Linear(4, 3), nn.Linear(4, 3)], torch.randn(2, 4)
        for model in models * 2:
            assert_close(compiled(model)(x), model(x))
        assert compilations.call_count == 2
        model.bias += 1
        assert_close(compiled(model)(x), model(x))
    weight = weakref.ref(model.weight)
    del model, models
    compilations.reset_mock()
    gc.collect()
    assert weight() is None


def test_writes_views_and_layouts():
    def function(x, total, start):
        total += x.sum((0, 2, 3))
        y = x * 2
        return y, y[:, 1::2], x[start:, 1], (x + 1).mT, x.shape[0] * start, x.bfloat16()

    fast = compiled(function, dynamic=True)
    for rows, start in ((5, 2), (6, 3)):
        x = torch.randn(rows, 3, 4, 7).to(memory_format=torch.channels_last)
        totals = torch.ones(3), torch.ones(3)
        found, expected = fast(x, totals[0], start), function(x, totals[1], start)
        assert_close(found, expected, check_stride=True)
        assert_close(*totals)
    assert found[0][:, 1].data_ptr() == found[1].data_ptr()
    assert found[2].data_ptr() == expected[2].data_ptr()


def test_random_numbers_follow_the_seed():
    fast, x = compiled(nn.Dropout(0.25)), torch.ones(4000)
    draws = [(torch.manual_seed(seed), fast(x))[1] for seed in (1, 2, 1)]
    assert draws[0].equal(draws[2]) and not draws[0].equal(draws[1])
    assert abs(draws[0].count_nonzero() - 3000) < 120


def test_a_gradient_is_refused():
    model, x = nn.Linear(4, 3), torch.randn(2, 4)
    with torch.enable_grad():
        y = compiled(model)(x)
        assert_close(y, model(x))
        with pytest.raises(ircomp.Error, match="for inference"):
            y.relu_().sum().backward()
        for written in (model(x), torch.zeros(2, 3)):
            compiled(lambda v: v.copy_(model(x) * 2).shape)(written)
            assert_close(written, model(x) * 2)
            with pytest.raises(ircomp.Error, match="for inference"):
                written.sum().backward()
    with forward_ad.dual_level(), pytest.raises(ircomp.Error, match="for inference"):
        compiled(model)(forward_ad.make_dual(x, x))


def test_transforms_differentiate_through_whole_layers():
    model, func = nn.Linear(3, 3), torch.func

    def loss(v):
        with torch.no_grad():
            fixed = v * 2
        return torch.einsum("i,i->", model(v).tanh(), fixed)

    def function(x):
        return func.vmap(func.grad(loss))(x), func.jacrev(model)(x[0]), func.jvp(model, (x,), (x,))

    x = torch.randn(2, 3)
    with torch.enable_grad():
        assert_close(compiled(function)(x), function(x))
        assert torch.is_grad_enabled()


def test_autocast():
    dense, gru, lstm = nn.Linear(4, 4), nn.GRU(4, 4), nn.LSTM(4, 4)
    encoder = nn.TransformerEncoderLayer(4, 2, 8, batch_first=True).eval()

    def function(x):
        return torch.einsum("bij,bjk->bik", dense(x), x.mT), gru(x), lstm(dense(x)), encoder(x)

    x = torch.randn(2, 2, 4)
    with torch.autocast("cpu"):
        assert_close(compiled(function)(x), function(x), rtol=0.03, atol=0.03)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_write_reaches_an_overlapping_input(mode):
    def function(a, b):
        a.mul_(3)
        return b + 1

    fast = compiled(function)
    for first, second, length in ((0, 6, 4), (0, 2, 4), (3, 2, 4), (1, 2, 5)):
        with mode():
            ours, theirs = torch.arange(12.0), torch.arange(12.0)
            parts = [[x[n : n + length] for n in (first, second)] for x in (ours, theirs)]
            assert_close(fast(*parts[0]), function(*parts[1]))
            assert_close(ours, theirs)


def test_a_cache_from_inference_mode_is_written_in_it():
    @torch.inference_mode()
    def step(x, cache):
        return cache.add_(x) * 2

    with torch.inference_mode():
        cache = torch.ones(3)
    assert compiled(lambda x: step(x, cache))(torch.ones(3)).tolist() == [4] * 3
    assert cache.tolist() == [2] * 3


def test_strided_views_of_parts():
    def function(x, block):
        frames = x[1:, 8:].as_strided((2, 3, 8), (16, 4, 1)) * 2
        corners = block.as_strided((2, 2), (24, 2)) + 1
        return (
            frames,
            corners,
            block.fill_diagonal_(5, wrap=True) * 1,
            (x + 1)[1:].fill_diagonal_(0),
        )

    x, whole = torch.randn(4, 16), torch.randn(8, 8)
    ours, theirs = whole.clone(), whole.clone()
    assert_close(compiled(function)(x, ours[:, 2:5]), function(x, theirs[:, 2:5]))
    assert_close(ours, theirs)
    with pytest.raises(ircomp.Error, match="no element of its input"):
        compiled(lambda v: v.as_strided((5,), (1,)) + 1)(whole[:, :3])
    fast = compiled(lambda v: v.as_strided((2,), (1,), 3) + 1)
    for start in (1, 2):  # The offset counts from the start of the storage.
        assert_close(fast(x[0, start : start + 5]), x[0, 3:5] + 1)


def test_foreach_ops():
    def function(x, y):
        a, b = [x, y[0]], [y, x[1]]
        torch._foreach_add_(a, b, alpha=2)
        products = torch._foreach_addcmul(a, b, b, [1, 2])
        limited = torch._foreach_maximum(products, 0.1)
        return limited, torch._foreach_norm(a, 1), torch._foreach_pow(2.0, a)

    given = torch.randn(2, 2, 3)
    assert_close(compiled(function)(*map(torch.clone, given)), function(*map(torch.clone, given)))


def test_arithmetic_on_sizes_and_floats(compilations):
    def function(x, t):
        n = x.shape[0]
        numbers = (
            1 / t,
            n % t,
            1 / math.sqrt(n),
            math.log2(n),
            round(n / 20, 1),
            (n << 2) ^ (n >> 1),
        )
        return [x[: round(n * 0.7)] * number for number in (*numbers, 20 // (n - 8))]

    fast = compiled(function, dynamic=True)
    for n, t in ((7, 0.7), (3, 1.3), (15, 2.5), (5, 0.1)):
        x = torch.randn(n, dtype=torch.float64)
        assert_close(fast(x, t), function(x, t))
    assert compilations.call_count == 1
    with pytest.raises(ircomp.Error, match="division by zero"):
        fast(torch.ones(8, dtype=torch.float64), 0.5)


def test_a_check_with_effects():
    fast, x = compiled(torch.linalg.inv), torch.tensor([[0.0, 2], [1, 3]])
    assert_close(fast(x), x.inverse())
    with pytest.raises(ircomp.Error, match="singular"):
        fast(x * 0)


def test_the_fused_ops_of_transformer_layers():
    """Without autograd, these layers call ops that PyTorch has no decomposition for."""
    settings = {"dim_feedforward": 12, "batch_first": True}
    late = nn.TransformerEncoderLayer(8, 2, **settings).eval()
    early = nn.TransformerEncoderLayer(8, 2, activation="gelu", norm_first=True, **settings).eval()

    def function(x, padding, causal):
        y = early(late(x, src_key_padding_mask=padding), causal)
        return late.self_attn(y, y, y, key_padding_mask=padding)

    given = torch.randn(2, 5, 8), torch.arange(10).view(2, 5) > 7, torch.ones(5, 5).triu(1) > 0
    assert_close(compiled(function)(*given), function(*given))


def test_tensors_that_the_model_writes_out():
    def function(x):
        return torch.cat([torch.tensor([]), x]), torch.tensor([1.0, 2]) * x, torch.tensor([])

    assert_close(compiled(function)(torch.ones(2)), function(torch.ones(2)))


def test_dynamic_image_sizes(compilations):
    model = nn.Sequential(nn.Conv2d(3, 4, 3, 2), nn.MaxPool2d(3, 2, 1), nn.Flatten(2))

    def function(x):
        y = model(x)
        return y.new_ones(torch.sym_sum((y.shape[2], x.shape[3], 1))), y

    fast = compiled(function, dynamic=True)
    for x in (torch.randn(2, 3, 11, 14), torch.randn(4, 3, 17, 12)):
        assert_close(fast(x), function(x))
    assert compilations.call_count == 1


def test_precision(compilations):
    model, x = nn.Linear(64, 96), torch.randn(5, 64)
    small = compiled(model, options={"precision": "int8"})
    first = small(x)
    held = model.weight.detach().numpy()
    assert small(x).equal(first) and compilations.call_count == 1
    for _ in range(2):
        held *= 2
        assert 1e-4 < (small(x) - model(x)).norm() / model(x).norm() < 2e-2
    assert_close(compiled(model)(x), model(x))


def test_refusals():
    with pytest.raises(Exception, match=rf"aten.mode.default: 1 of them, first at {__file__}"):
        compiled(lambda x: x.mode())(torch.ones(3))
    with pytest.raises(Exception, match="unknown option 'fast'"):
        compiled(lambda x: x + 1, options={"fast": True})(torch.ones(3))
