"""Ordinary uses of each family of ops."""

import torch
import torch.nn.functional as F
from harness import Case, case
from torch import nn
from torch.export import Dim

NAN, INF = float("nan"), float("inf")


def _wide_range():
    magnitudes = torch.tensor([0, 1e-20, 1e-4, 0.3, 0.5, 0.999, 1, 1.001, 1.5, 2.5, 8, 30, 88, 1e4])
    return torch.cat([magnitudes, -magnitudes, torch.tensor([1e30, INF, -INF, NAN])])


def _apply_each(namespace, names):
    return lambda *xs: {name: getattr(namespace, name)(*xs) for name in names.split()}


_TRANSCENDENTAL = (
    "sqrt rsqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh "
    "asinh acosh atanh erf erfc sigmoid reciprocal"
)


@case
def transcendental_f32():
    return Case(_apply_each(torch, _TRANSCENDENTAL), [_wide_range()], tolerance=1e-30)


@case
def transcendental_f64():
    return Case(_apply_each(torch, _TRANSCENDENTAL), [_wide_range().double()])


@case
def rounding_and_classes():
    names = "floor ceil trunc round frac abs neg sign signbit square isnan isinf isfinite"
    each = _apply_each(torch, names)
    powers = 2.0 ** torch.arange(-30, 31)
    return Case(
        lambda x, powers: (each(x), x.round(decimals=1), powers.log2()),
        [_wide_range(), powers],
        exact=True,
    )


@case
def binary_functions():
    names = "pow atan2 copysign hypot fmod remainder floor_divide logaddexp xlogy le gt logical_xor"
    values = torch.tensor([0, 0.1, 1, 2, 2.5, 7, INF, NAN])
    values = torch.cat([values, -values[:-1]])
    return Case(_apply_each(torch, names), [values[:, None], values])


@case
def powers_and_scaled_sums():
    def model(x, whole):
        powers = [x**exponent for exponent in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)]
        scaled = (x.add(x.flip(0), alpha=0.3), whole.sub(2, alpha=3), torch.rsub(x, 1, alpha=2))
        return powers, scaled, 1.5**x, whole ** whole.abs(), x.addcmul(x, x, value=2)

    return Case(model, [torch.randn(19) * 3, torch.arange(-4, 5)])


@case
def bitwise_logic():
    def model(a, b):
        p, q = a > 0, b > 0
        return a & b, a | 5, a ^ b, ~a, a << 2, a >> 1, 1 << (b & 7), p & q, p | q, p ^ q, ~p

    return Case(model, [torch.randint(-99, 99, (3, 11)), torch.randint(-99, 99, (11,)).int()])


@case
def activations():
    each = _apply_each(F, "relu6 elu selu celu silu mish softplus softsign logsigmoid hardsigmoid")

    def model(x, slopes):
        gelus = (F.gelu(x), F.gelu(x, approximate="tanh"))
        tuned = (F.elu(x, 0.5), F.softplus(x, 2, 3), F.threshold(x, 0.5, 9), F.hardtanh(x, -2, 0.5))
        return each(x), gelus, tuned, F.prelu(x, slopes), F.glu(x, 0), x.log_softmax(1)

    return Case(model, [torch.linspace(-30, 30, 120).view(4, 3, 10), torch.randn(3)])


@case
def views_and_copies():
    def model(x):
        reshaped = (x.view(-1, 4), x.flatten(1), x.unflatten(2, (2, -1)), x[None].squeeze(0))
        moved = (x.permute(2, 0, 1), x.movedim(0, -1), x.mT, x[0].t(), x.flip(0, 2), x.rot90())
        sliced = (x[1, -2:, ::3], x[..., -9:9], x.narrow(2, -3, 2), x.unfold(2, 2, 2))
        diagonals = (x.diagonal(1, 1, 2), x.diagonal(-1), x[0].diag_embed(), x.tril(-1), x.triu(2))
        pieces = (
            x.split(3, 2),
            x.split([1, 2], 1),
            x.chunk(2, 1),
            x.unbind(),
            x.tensor_split(3, 2),
        )
        copies = (x[:, :1].expand(2, 2, 5, -1), x.repeat(2, 1, 2, 1), x.repeat_interleave(2, 1))
        joined = (torch.stack([x, -x], -1), x.roll((1, -5), (1, 2)), x.roll(5))
        return (
            reshaped,
            moved,
            sliced,
            diagonals,
            pieces,
            copies,
            joined,
            x.as_strided((3, 3), (5, 2), 1),
        )

    return Case(model, [torch.randn(2, 3, 4)], exact=True)


@case
def padding_modes():
    def model(x):
        modes = ("constant", "reflect", "replicate", "circular")
        padded = [
            F.pad(x, widths, mode) for mode in modes for widths in ((3, 1, 0, 2), (-1, 2, 1, -1))
        ]
        return padded, F.pad(x, (0, 0, 0, 0, 1, 2), value=-INF), F.pad(x[0], (2, 2), "reflect")

    return Case(model, [torch.randn(2, 2, 4, 5)], exact=True)


@case
def factories():
    def model(x):
        ranges = (
            torch.arange(5),
            torch.arange(7, -3, -3),
            torch.arange(0.1, 1, 0.2),
            torch.arange(3.0),
        )
        spaced = (torch.linspace(-1, 2, 7), torch.linspace(3, 4, 1), torch.logspace(0, 2, 3))
        filled = (
            torch.full((2,), 7),
            torch.full((), True),
            x.new_ones(2),
            torch.zeros_like(x).int(),
        )
        return ranges, spaced, filled, torch.eye(2, 3), x + torch.tensor([1.0, 2.0]), None, 3

    return Case(model, [torch.randn(2).double()])


@case
def advanced_indexing():
    def model(x, rows, columns):
        return (
            (x[rows], x[:, rows, columns], x[rows, :, columns], x[..., columns], x[1, :, rows]),
            (x[[0, -1]], x[rows[0, 0]], x.index_select(-1, columns.abs()), x.take(rows * 9)),
            x.gather(1, rows.abs().view(1, 2, 1).expand(2, 2, 4)),
            x.take_along_dim(x.argsort(2), 2),
        )

    return Case(model, [torch.randn(3, 4, 5), torch.tensor([[2], [-3]]), torch.tensor([1, -1, 0])])


@case
def scatters():
    def model(x, indices, updates, rows):
        reduced = [
            x.scatter_reduce(0, indices, updates, kind, include_self=include)
            for kind in ("sum", "prod", "mean", "amax", "amin")
            for include in (True, False)
        ]
        by_rows = (
            x.index_add(0, rows, updates, alpha=2),
            x.index_copy(0, rows[:2], updates[:2]),
            x.index_fill(1, rows - 2, 9),
            x.index_put((rows,), updates, accumulate=True),
            x.index_put((rows[:2, None], rows[1:] + 1), updates[0, :2]),
        )
        by_views = (
            x.slice_scatter(updates[:2], 0, 1, 3),
            x.slice_scatter(updates[:2], 0, 0, 4, 3),
            x.select_scatter(updates[0], 0, -1),
            x.diagonal_scatter(updates[0, :4], 1),
            x.masked_scatter(x > 0, updates.repeat(2, 1)),
        )
        return (
            reduced,
            by_rows,
            by_views,
            x.scatter(1, indices[:, :1], updates),
            x.scatter(0, indices, 5),
        )

    inputs = [torch.randn(4, 5), torch.randint(0, 3, (3, 4)), torch.randn(3, 5)]
    return Case(model, [*inputs, torch.tensor([3, 0, 3])])


@case
def searches_and_counts():
    def model(x, edges, counts):
        found = (
            torch.bucketize(x, edges),
            torch.searchsorted(edges, x, right=True, out_int32=True),
        )
        runs = edges.repeat_interleave(counts, output_size=6)
        return (
            found,
            runs,
            x.histc(4, -1, 1),
            torch.isin(x, edges),
            torch.cdist(x, x, 1),
            F.pdist(x),
        )

    x = torch.randint(-3, 4, (4, 6)) / 2
    return Case(model, [x, torch.tensor([-1, 0, 0.5, 1]), torch.tensor([2, 0, 1, 3])])


@case
def embedding_bags():
    def model(table, ids, starts, factors):
        modes = ("sum", "mean", "max")
        bags = [F.embedding_bag(ids, table, starts, mode=mode, padding_idx=1) for mode in modes]
        weighted = F.embedding_bag(ids, table, starts, mode="sum", per_sample_weights=factors)
        from_the_end = torch.embedding_bag(table, ids, starts, False, 0, False, None, False, -1)
        return bags, weighted, from_the_end[0], F.embedding_bag(ids.view(2, 3), table)

    ids, starts = torch.tensor([4, 1, 0, 2, 2, 3]), torch.tensor([0, 3, 3, 5])
    return Case(model, [torch.randn(5, 3), ids, starts, torch.randn(6)])


@case
def matrix_products():
    def model(x, matrix, vector, stack):
        plain = (x @ matrix, matrix.t() @ x.mT, x @ vector, vector @ matrix, vector @ vector)
        added = (
            torch.addmm(matrix[0], x[0], matrix, beta=0.5, alpha=2),
            torch.addmm(matrix[0] * NAN, x[0], matrix, beta=0),
            torch.addbmm(matrix[0], x, stack[:2, 0]),
            F.linear(vector, matrix.t(), matrix[0]),
            F.bilinear(x, x, stack[:, 0, :, :4]),
        )
        return (
            plain,
            added,
            x @ stack,
            (x * 9).long() @ (matrix * 9).long(),
            torch.outer(vector, vector),
        )

    shapes = [(2, 3, 4), (4, 5), (4,), (3, 1, 4, 5)]
    return Case(model, [torch.randn(shape) for shape in shapes], tolerance=1e-5)


@case
def grouped_matrix_products():
    inputs = [torch.randn(7, 8), torch.randn(3, 8, 16)]
    ends = torch.tensor([2, 2, 7], dtype=torch.int32)
    return Case(torch._grouped_mm, [*(x.bfloat16() for x in inputs), ends])


@case
def einsums():
    def model(x, y, square):
        return (
            torch.einsum("bij,bkj->bik", x, y),
            torch.einsum("...j,...kj", x[:, :1, None], y[:, None]),
            torch.einsum("bij,jk,blk->li", x, square, y),
            torch.einsum("ii", square),
            torch.einsum("ii,bki->ikb", square, y),
            torch.einsum("bij,bkj->", x, y[:1, :, :1]),
            torch.einsum("ba", square),
            torch.tensordot(x, y, ([0, 2], [0, 2])),
        )

    return Case(
        model, [torch.randn(2, 3, 4), torch.randn(2, 5, 4), torch.randn(4, 4)], tolerance=1e-5
    )


@case
def norms():
    def model(x, last, channel, positive):
        return (
            F.layer_norm(x, [5], last, last.flip(0)),
            F.layer_norm(x, [3, 5], eps=0.1),
            F.layer_norm(x.bfloat16(), [5], last.bfloat16()),
            torch.native_layer_norm(x, [5], last, None, 1e-5),
            F.rms_norm(x, [5], last),
            F.group_norm(x, 2, channel, positive),
            torch.native_group_norm(x, channel, None, 2, 4, 15, 2, 1e-5),
            F.instance_norm(x, weight=channel),
            F.batch_norm(x, channel, positive, positive, channel),
            F.batch_norm(x, None, None, training=True),
            F.normalize(x, dim=1),
            F.local_response_norm(x, 2),
        )

    inputs = [torch.randn(2, 4, 3, 5), torch.randn(5), torch.randn(4), torch.rand(4) + 0.5]
    return Case(model, inputs, tolerance=1e-5)


@case
def attention_variants():
    attend = F.scaled_dot_product_attention

    def model(q, k, v, bias):
        visible = (bias > 0).index_fill(0, torch.tensor([1]), False)
        return (
            attend(q, k, v),
            attend(q, k, v, visible),
            attend(q, k, v, bias.masked_fill(~visible, -INF), scale=-0.3),
            attend(q, k, v, is_causal=True),
            attend(q, k[:, :2], v[:, :2], enable_gqa=True),
            attend(q[0], k[0, :1], v[0, :1], bias[:1]),
            attend(q.half(), k.half(), v.half()),
        )

    def call(queries, keys):
        shapes = [(2, 4, queries, 8), (2, 4, keys, 8), (2, 4, keys, 6), (queries, keys)]
        return [torch.randn(shape) for shape in shapes]

    queries, keys = Dim("queries", min=3, max=40), Dim("keys", min=1, max=40)
    shapes = [{2: queries}, {2: keys}, {2: keys}, {0: queries, 1: keys}]
    return Case(model, call(5, 7), shapes, more=[call(33, 1), call(20, 35)])


@case
def transformer_layer():
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True).eval()
    return Case(layer, [torch.randn(2, 5, 8)], tolerance=1e-5)


@case
def recurrent_layers():
    class Recurrent(nn.Module):
        def __init__(self):
            super().__init__()
            self.lstm, self.gru = nn.LSTM(3, 4, bidirectional=True), nn.GRU(3, 4)

        def forward(self, x):
            return self.lstm(x), self.gru(x)

    more = [[torch.randn(2, 1, 3)]]
    return Case(Recurrent().eval(), [torch.randn(2, 3, 3)], [{1: Dim("batch", max=8)}], more=more)


@case
def decomposed_layers_and_losses():
    def model(x, grid, labels):
        logits = x.flatten(1)
        return (
            F.grid_sample(x, grid, align_corners=False),
            F.fold(F.unfold(x, 2), (4, 4), 2),
            F.pixel_unshuffle(x, 2),
            F.cross_entropy(logits, labels, ignore_index=3),
            F.binary_cross_entropy_with_logits(logits, logits.sigmoid()),
            F.cosine_similarity(x, x.flip(0)),
        )

    return Case(model, [torch.randn(2, 2, 4, 4), torch.randn(2, 3, 3, 2), torch.tensor([7, 3])])


@case
def regions_without_gradients():
    class Regions(nn.Module):
        def forward(self, x):
            with torch.no_grad():
                y = x.sin()
            with torch.autocast("cpu", enabled=False):
                return y @ x.t(), y

    return Case(Regions(), [torch.randn(3, 4)])


@case
def regions_with_autocast():
    def model(x):
        with torch.autocast("cpu", torch.bfloat16):
            return x @ x.t(), x + 1

    return Case(model, [torch.randn(3, 4)])


@case
def numbers_read_from_tensors():
    def model(x, position):
        index = position.item()
        torch._check(index != 2)
        y = x * x.max().item() + (index + 1)
        return y.select_scatter(x[0], 0, index), x[position], x + (index > 0)

    x = torch.randn(4, 3)
    rejected = [([x, torch.tensor(2)], "_assert_scalar"), ([x, torch.tensor(4)], "out of range")]
    return Case(model, [x, torch.tensor(1)], more=[[x, torch.tensor(-1)]], rejected=rejected)


@case
def assertions_on_data_fail_the_call():
    def model(x):
        torch._assert_async((x > 0).all(), "must be positive")
        return x.log()

    x = torch.rand(5) + 1
    return Case(model, [x], rejected=[([x - 2], r"aten\._assert_async")])
