"""PyTorch's ops against eager PyTorch. Each group is one exported program, since exporting is slow."""

import numpy as np
import pytest

import ircomp

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional

# x and y are 2x4x6x6 floats, i has integers from 0 to 5 in that shape, and m is 6x6.
GROUPS = {
    "elementwise": """
        x + 2 * y; torch.sub(x, y, alpha=3); 2 - x; x / y; i // 2; -i % 4; x // y; x.fmod(y); i / 2
        x ** 2; x.abs() ** y; 2 ** x; x.clamp(-1, 0.5); x.clamp(min=y); x.round(); x.round(decimals=1)
        x > y; i != 2; (i > 2) & (x < 0); (i > 2) + (x < 0); i << 2; i ^ 3; x.to(torch.int32); x.half() * 3
        x.where(i > 2, 0); x.masked_fill(i == 0, -torch.inf); x.log().nan_to_num(); x.lerp(y, 0.3)
        F.gelu(x); F.gelu(x, approximate="tanh"); F.silu(x); F.mish(x); F.hardswish(x); F.softplus(x)
        F.elu(x); F.selu(x); F.celu(x); F.glu(x, 1); F.logsigmoid(x); F.prelu(x, m[0, :4]); F.relu6(x); F.rrelu(x)
        x.atan2(y); x.sinc(); x.sgn(); x.frac(); x.logaddexp(y); x.sigmoid().logit(); x.addcmul(y, y)
        x.isfinite(); x.isclose(y, atol=1); torch.isin(i, i[0, 0, 0, :2]); x.xlogy(y.abs()); x.deg2rad()
        torch.fake_quantize_per_tensor_affine(x, 0.1, 3, 0, 15); torch.fake_quantize_per_channel_affine(x, m[0].exp(), i[0, 0, 0].int(), 2, 0, 7)
    """,
    "reductions": """
        x.sum(); x.mean((2, 3)); i.sum(1); x.amax(1); x.min(2); x.argmax(); x.argmin(1, True); x.prod(1)
        x.var(1); x.std((2, 3)); x.norm(dim=1); x.norm(1); F.normalize(x); (x > 0).all(1); (x > 2).any()
        x.logsumexp(1); x.softmax(1); x.log_softmax(-1); x.cumsum(2); i.cumprod(1); x.cummax(3); x.aminmax()
        x.topk(2); x.sort(2, descending=True); i.argsort(stable=True); x.median(1); x.kthvalue(2)
        x @ m; x @ m[0]; torch.einsum("bcij,bcjk->bik", x, y); torch.addmm(m[0], m, m, beta=2, alpha=3)
        torch.cdist(x[0], y[0]); F.cosine_similarity(x, y); m[0].outer(m[1]); i.count_nonzero(1); m.trace()
        F.cross_entropy(m, i[0, 0, 0]); F.mse_loss(x, y); x.nansum(1); torch.tensordot(x, m, 2)
        F.multi_margin_loss(m[0], i[0, 0, 0, 0], 2, reduction="none"); F.multilabel_margin_loss(m, i[0, 0] - 1, reduction="none")
    """,
    "movement": """
        x.permute(3, 0, 2, 1).reshape(6, -1); x[:, 1::2, -4:, None]; x[1, ..., -1]; x.flip(1, 3); x.roll(2, 3)
        torch.cat([x, i], 1); torch.stack([x, y], 2); x.chunk(4, 2); x.unbind(1); m.expand(2, -1, -1)
        x.repeat(1, 2, 1, 1); x.repeat_interleave(2, 1); x.tril(1); x.diagonal(1, 2, 3); m.diag_embed()
        F.pad(x, (1, -2, 0, 3), value=2); F.pad(x, (1, 2, 3, 0), "reflect"); F.pad(x, (1, 2, 0, 1), "circular")
        F.pixel_shuffle(x, 2); F.pixel_unshuffle(x, 2); x.unfold(2, 3, 2); F.unfold(x, 3, padding=1)
        F.fold(x.flatten(2), 7, 2); m.as_strided((3, 3), (2, 1), 1); x.diff(); F.channel_shuffle(x, 2)
        torch.arange(1, 9, 2.5); torch.linspace(0, 1, 7); torch.eye(3); x.new_ones(2); torch.tensor([1, 2])
        torch.meshgrid(m[0], m[1], indexing="ij"); x.slice_scatter(y[:, :2], 1, 0, 4, 2); torch.triu_indices(3, 4)
        x.diagonal_scatter(y[:, 0, :, :3], 3, 1, 3); m.clone().fill_diagonal_(2)
    """,
    "indexing": """
        m[i]; x[:, i[0, 0, 0] % 4, :, -i[0, 0, 1]]; x.gather(2, i); x.index_select(3, i[0, 0, 0]); x[x > 0]
        F.embedding(i, m); F.one_hot(i, 6); i.nonzero(); x.masked_scatter(i > 2, y); x.take(i); x.masked_select(i > 2)
        x.scatter(2, i, 1.5); x.scatter_add(3, i, y); x.scatter_reduce(3, i, y, "amax", include_self=False)
        m.index_put((i[0, 0, 0],), m, True); x.index_add(2, i[0, 0, 0], y); x.index_fill(2, i[0, 0, 0], 2)
        x.index_copy(1, torch.tensor([2, 0]), y[:, :2]); torch.bucketize(x, m[0].sort()[0], out_int32=True); F.embedding_bag(i[0, 0], m)
        m.repeat_interleave(i[0, 0, 0], 0); x.histc(4, -1, 1); i.flatten().bincount(minlength=8); i[0, 0, 0].bincount(m[0])
        i.unique(return_inverse=True, return_counts=True); i[0].unique(); i.unique_consecutive(True, True); m.put(i[0, 0], m, True)
        i[0].nonzero_static(size=150); i.nonzero_static(size=3); x.index_reduce(2, i[0, 0, 0], y, "amin"); torch.searchsorted(m[0].sort()[0], 0.1)
    """,
    "solvers": """
        (x + m * 4).inverse(); x.det(); x.slogdet(); (m * 0).det(); torch.linalg.solve(m, x); torch.linalg.solve(m, m[0]); torch.linalg.solve(m, x[0], left=False)
        torch.linalg.solve_triangular(x / 4, y, upper=False, unitriangular=True); torch.linalg.solve_triangular(m.exp(), x, upper=True, left=False)
        torch.linalg.inv_ex(m * 0).info; m.addbmm(x[0], y[0], beta=2); torch._int_mm(i[0, 0].char(), -i[0, 1].char())
    """,
    "layers": """
        F.conv2d(x, y[..., :3, :3], m[0, :2], 2, 1); F.conv2d(x, y[:, :2, :2, :3], padding="same", groups=2)
        F.conv1d(x[0], m.view(2, 6, 3), dilation=2); F.conv_transpose2d(x, y.view(4, 2, 6, 6), None, 2, 1, 1)
        F.max_pool2d(x, 3, 2, 1, return_indices=True); F.max_pool1d(x[0], 4, ceil_mode=True); F.lp_pool2d(x, 2, 2)
        F.avg_pool2d(x, 3, 2, 1, True, False); F.adaptive_avg_pool2d(x, (4, 1)); F.adaptive_max_pool2d(x, 4)
        F.interpolate(x, scale_factor=1.5); F.interpolate(x, (9, 4), mode="bilinear", align_corners=True)
        F.interpolate(x, (9, 4), mode="bicubic"); F.interpolate(x, (4, 3), mode="bilinear", antialias=True)
        F.grid_sample(x, y[..., :2], align_corners=False); F.affine_grid(x[:, 0, :2, :3], (2, 1, 3, 3), False)
        F.layer_norm(x, (6, 6), m, m); F.rms_norm(x, (6,), m[0]); F.group_norm(x, 2, m[0, :4]); F.instance_norm(x)
        F.batch_norm(x, m[0, :4], m[1, :4].abs()); F.local_response_norm(x, 2); F.bilinear(m, m, x[0]); torch._weight_norm(m, m[:, :1])
        F.scaled_dot_product_attention(x, y, y, m); F.scaled_dot_product_attention(x, y[:, :2], y[:, 2:], is_causal=True, enable_gqa=True)
    """,
    "signals": """
        torch.view_as_real(torch.fft.rfft(x)); torch.fft.irfft2(torch.complex(x, y), norm="ortho"); torch.fft.fft(x, 4, 2).abs()
        torch.stft(x.flatten(), 16, window=torch.hann_window(16), return_complex=True); torch.polar(x, y) * torch.complex(y, x)
        torch.complex(x, y).angle(); torch.complex(x, y).conj().imag; x.angle(); torch.hamming_window(5); torch.blackman_window(6, False)
        torch.kaiser_window(5, True, 3.0); torch.bartlett_window(4); torch.fft.rfftfreq(6, 0.5); torch.complex(x, y).conj_physical()
    """,
}  # fmt: skip


class Expressions(nn.Module):
    def __init__(self, texts):
        super().__init__()
        self.texts = texts

    def forward(self, x, y, i, m):
        names = {"torch": torch, "F": F, "x": x, "y": y, "i": i, "m": m}
        results = [eval(text, names) for text in self.texts]
        return [list(x) if isinstance(x, tuple) else [x] for x in results]


def expressions(group):
    return [text.strip() for line in GROUPS[group].strip().splitlines() for text in line.split(";")]


def inputs():
    torch.manual_seed(0)
    return (
        *torch.randn(2, 2, 4, 6, 6).clone().unbind(),
        torch.randint(6, (2, 4, 6, 6)),
        torch.randn(6, 6),
    )


@pytest.mark.parametrize("group", GROUPS)
def test_ops(group):
    model, given = Expressions(expressions(group)), tuple(x.clone() for x in inputs())
    found = ircomp.interpret(torch.export.export(model, given))["main"](*given)
    expected = [(text, x) for text, results in zip(model.texts, model(*given)) for x in results]
    for ours, (text, theirs) in zip(found, expected, strict=True):
        theirs = theirs.resolve_neg().numpy()
        np.testing.assert_allclose(ours, theirs, 1e-4, 2e-5, err_msg=text, strict=True)
