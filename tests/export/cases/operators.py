"""Operators that exporters get wrong at other sizes or for other inputs."""

import torch
from torch import nn
from torch.nn import functional

from tests.export.cases.case import (
    BATCH,
    IMAGE,
    IMAGES,
    SEQUENCE,
    STEPS,
    Head,
    Stack,
    case,
    normal,
)

MASKED = {"x": {0: "batch", 1: "length"}, "mask": {0: "batch", 1: "length"}}
GRAPH = {"x": {0: "nodes"}, "edges": {1: "edges"}}


def masked(*calls):
    """Each call is a length and, for each row, where its mask turns true."""
    return lambda: [
        (torch.randn(len(starts), length, 6), torch.arange(length) >= torch.tensor(starts)[:, None])
        for length, starts in calls
    ]


def graphs():
    ring = torch.stack([torch.arange(5), torch.arange(5).roll(1)])
    return [(torch.randn(5, 6), ring), (torch.randn(4, 6), torch.randint(4, (2, 30)))]


@case(IMAGES, IMAGE)
def adaptive_pool_dynamic_size():
    return Stack(nn.Conv2d(3, 2, 3, padding=1), nn.AdaptiveAvgPool2d((3, 2)), nn.Flatten())


@case(IMAGES, IMAGE)
def adaptive_max_pool_dynamic_size():
    return Stack(nn.Conv2d(3, 2, 3, padding=1), nn.AdaptiveMaxPool2d(3))


@case(IMAGES, IMAGE)
class InterpolateToInputSize(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Conv2d(3, 3, 3, stride=2, padding=1)

    def forward(self, x):
        return x + functional.interpolate(self.down(x), size=x.shape[2:], mode="bilinear")


@case(normal((2, 3, 16, 16), (1, 3, 32, 48), (3, 3, 8, 24)), IMAGE)
class SizesMustBeMultiples(nn.Module):
    def __init__(self):
        super().__init__()
        self.down, self.up = nn.Conv2d(3, 4, 8, stride=8), nn.ConvTranspose2d(4, 3, 8, stride=8)

    def forward(self, x):
        return torch.cat([x, self.up(self.down(x))], dim=1)


@case(normal((1, 5, 4), (1, 5, 4), (2, 5, 4), (7, 5, 4)), BATCH)
class BatchOneExample(nn.Module):
    def __init__(self):
        super().__init__()
        self.token = nn.Parameter(torch.randn(1, 1, 4))
        self.attention = nn.MultiheadAttention(4, 2, batch_first=True)

    def forward(self, x):
        x = torch.cat([self.token.expand(x.shape[0], -1, -1), x], dim=1)
        return self.attention(x, x, x, need_weights=False)[0][:, 0]


@case(normal((2, 64), (1, 40), (3, 131)), SEQUENCE)
class ComplexStft(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("window", torch.hann_window(16))

    def forward(self, x):
        return torch.stft(x, 16, hop_length=4, window=self.window, return_complex=True).abs()


@case(masked((5, [0, 0]), (9, [0, 0, 0]), (5, [2, 0])), MASKED)
class FullyMaskedAttentionRow(Head):
    def allowed(self, mask):
        position = torch.arange(mask.shape[1])
        return (position[:, None] >= position[None, :]) & mask[:, None, None, :]

    def forward(self, x, mask):
        q = self.head(x)[:, None]
        return functional.scaled_dot_product_attention(q, q, q, attn_mask=self.allowed(mask))


@case(masked((5, [0, 0]), (5, [2, 0])), MASKED)
class FullyMaskedByInfinity(FullyMaskedAttentionRow):
    def allowed(self, mask):
        return torch.where(super().allowed(mask), 0.0, -torch.inf)


@case(masked((5, [5, 3]), (3, [3]), (11, [11, 4, 7])), MASKED)
class TransformerFastPath(nn.Module):
    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(6, 2, dim_feedforward=16, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, num_layers=1)

    def forward(self, x, mask):
        return self.encoder(x, src_key_padding_mask=mask)


@case(STEPS, SEQUENCE)
class GruDynamicLength(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.GRU(6, 5, batch_first=True)

    def forward(self, x):
        steps, _ = self.rnn(x)
        return torch.cat([steps, steps.mean(dim=1, keepdim=True).expand_as(steps)], dim=-1)


@case(
    lambda: [
        (torch.randn(len(lengths), max(lengths), 6), torch.tensor(lengths))
        for lengths in ([5, 3], [2], [4, 9, 1])
    ],
    {**SEQUENCE, "lengths": {0: "batch"}},
    refused="conversion_failed",
    formats=("pt2",),
)
class PackedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(6, 5, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        packed = nn.utils.rnn.pack_padded_sequence(x, lengths, True, enforce_sorted=False)
        steps, (last, _) = self.rnn(packed)
        return nn.utils.rnn.pad_packed_sequence(steps, True, total_length=x.shape[1])[0], last


@case(graphs, GRAPH)
class IndexAddWithRepeats(Head):
    def forward(self, x, edges):
        return self.head(torch.zeros_like(x).index_add_(0, edges[1], x[edges[0]]))


@case(graphs, GRAPH)
class IndexPutAccumulate(Head):
    def forward(self, x, edges):
        return self.head(torch.zeros_like(x).index_put((edges[1],), x[edges[0]], accumulate=True))


@case(graphs, GRAPH)
class ScatterMeanWithRepeats(Head):
    def forward(self, x, edges):
        index = edges[1, :, None].expand(-1, 6)
        return self.head(x.scatter_reduce(0, index, x[edges[0]], "mean", include_self=False))


@case(
    lambda: [
        (torch.randint(20, (count,)), torch.tensor(offsets))
        for count, offsets in ((8, [0, 3, 5]), (4, [0]), (12, [0, 1, 1, 9]))
    ],
    {"tokens": {0: "tokens"}, "offsets": {0: "bags"}},
)
class BagsWithOffsets(nn.Module):
    def __init__(self):
        super().__init__()
        self.bag = nn.EmbeddingBag(20, 4, mode="sum")

    def forward(self, tokens, offsets):
        return self.bag(tokens, offsets)


@case()
class SelectionOfVariableSize(Head):
    def forward(self, x):
        scores = self.head(x)
        return scores[scores[:, 0] > 0]


def squares(*sizes):
    return normal(*((1, 3, size, size) for size in sizes))


@case(squares(32, 26, 30, 52, 60, 120), IMAGE)
def nearest_resize_to_size():
    return Stack(nn.Upsample(size=(64, 64)), nn.Conv2d(3, 2, 1))


@case(squares(32, 10, 21, 30, 90, 100), IMAGE)
def fractional_scale_factor():
    return Stack(nn.Upsample(scale_factor=0.7, mode="bilinear"), nn.Conv2d(3, 2, 1))


@case(normal((1, 3, 96, 128), (1, 3, 17, 40), (1, 3, 224, 224), (1, 3, 720, 1280)), IMAGE)
def bilinear_resize_to_224():
    return Stack(nn.Upsample(size=(224, 224), mode="bilinear"), nn.Conv2d(3, 4, 4, 4))


@case(
    lambda: [(torch.randn(2, 6, 6),), (torch.randint(4, (2, 6, 6)) / 3,), (torch.zeros(1, 6, 6),)]
)
class DirectionOfFlatGradients(nn.Module):
    def forward(self, x):
        return torch.atan2(x[:, 1:, 1:] - x[:, :-1, 1:], x[:, 1:, 1:] - x[:, 1:, :-1])


@case(
    lambda: [(torch.randint(10**5, (2, 4)),), (1_700_000_000 + torch.randint(10**6, (8, 64)),)],
    SEQUENCE,
)
class SmallTimestampsInExample(nn.Module):
    def __init__(self):
        super().__init__()
        self.hours = nn.Embedding(24, 3)

    def forward(self, x):
        return self.hours(torch.div(x, 3600, rounding_mode="trunc") % 24)


@case(normal((12, 8), (1, 8), (50, 8)))
class GroupedMatmulExperts(nn.Module):
    def __init__(self):
        super().__init__()
        self.router = nn.Linear(8, 4)
        self.experts = nn.Parameter(torch.randn(4, 8, 8))

    def forward(self, x):
        chosen, order = self.router(x).argmax(1).sort()
        ends = torch.histc(chosen.float(), bins=4, min=0, max=3).cumsum(0, dtype=torch.int32)
        return functional.grouped_mm(x[order], self.experts, offs=ends)[order.argsort()]


@case(STEPS, SEQUENCE)
class StableArgsortCompaction(Head):
    def forward(self, x):
        order = torch.argsort((self.head(x)[..., 0] < 0).float(), dim=1, stable=True)
        return x.gather(1, order.unsqueeze(-1).expand_as(x))


@case(
    lambda: [(torch.randn(n, 5, 6), torch.randn(n, 4, 4) + 4 * torch.eye(4)) for n in (2, 1, 4)],
    {**BATCH, "camera": {0: "batch"}},
)
class CameraMatrixInverse(Head):
    def forward(self, x, camera):
        return self.head(x) @ torch.linalg.inv(camera)
