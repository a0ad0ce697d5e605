"""Draws single layers of random shapes, which cover what the networks of the sweep leave out."""

import contextlib
import math
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

Layer = tuple[Callable[..., Any], list[Tensor]]

_MAX_ELEMENTS = 3e8
_MAX_FLOPS = 1.5e12


class _Draws(random.Random):
    dtype = torch.float32
    # Only large convolutions and normalisations, in the round sizes that most networks have.
    is_typical = False

    def between(self, low: float, high: float) -> int:
        """Return a number whose logarithm is uniform."""
        return round(math.exp(self.uniform(math.log(low), math.log(high))))

    def width(self, low: int, high: int) -> int:
        """Return a size that is usually as round as a network's."""
        size = self.between(low, high)
        if self.is_typical:
            return self.choice([32, 64, 64, 96, 128, 128, 192, 256, 256, 384, 512, 512, 768, 1024, 2048])
        unit = min(self.choice([1, 8, 32, 64, 64, 128, 128, 256, 256, 1024]), 1 << size.bit_length() - 1)
        return size // unit * unit

    def tensor(self, *shape: int) -> Tensor:
        if math.prod(shape) > _MAX_ELEMENTS:
            raise OverflowError
        return torch.randn(shape, device="cuda", dtype=self.dtype)

    def images(self, channels: int, dims: int = 2) -> Tensor:
        side = self.between(*{1: (32, 16_000), 2: (4, 512), 3: (4, 96)}[dims])
        batch = self.between(1e5, 2e8) // (channels * side**dims)
        if self.is_typical:
            side = self.choice([7, 8, 14, 16, 28, 32, 56, 64, 112, 128, 224, 256]) if dims == 2 else side
            batch = 1 << (self.between(2e6, 4e8) // (channels * side**dims)).bit_length() >> 1
        images = self.tensor(min(max(batch, 2), 1024), channels, *[side] * dims)
        return images.contiguous(memory_format=torch.channels_last) if dims == 2 and self.random() < 0.3 else images

    def limit(self, flops: float) -> None:
        if flops > _MAX_FLOPS / (1 if self.dtype != torch.float32 else 3 if self.is_typical else 8):
            raise OverflowError


def _convolution(draw: _Draws) -> Layer:
    dims, kind = draw.choice([1, 2, 2, 2, 2, 2, 3]), draw.choice(["dense"] * 3 + ["depthwise", "grouped", "transposed"])
    before = 3 if draw.random() < 0.05 else draw.width(16, 1536)
    after, groups = draw.choice([before, before, 2 * before, draw.width(8, 1024)]), 1
    if kind == "depthwise":
        after = groups = before
    elif kind == "grouped":
        groups = draw.choice([2, 4, 8, 16, 32, 32, 64])
        before = after = groups * draw.choice([4, 8, 16, 24, 32, 64])
    size = draw.choice([3, 3, 5, 7] if kind == "depthwise" else [1, 3, 3, 3, 3, 4, 5, 7] if dims < 3 else [1, 3, 3])
    size = draw.choice([1, 1, 3, 3, size]) if draw.is_typical and kind == "dense" else size
    stride = 2 if kind == "transposed" else draw.choice([1, 1, 1, 2])
    dilation = draw.choice([1] * 9 + [2, 6]) if stride == 1 else 1
    images = draw.images(before, dims)
    draw.limit(2 * images.numel() * after // groups * size**dims)
    draw.tensor(images.numel() // before * after * (stride**dims if kind == "transposed" else 1))
    if kind == "transposed":
        size = draw.choice([2, 3, 4])
        weight = draw.tensor(before, after, *[size] * dims)
        return partial(getattr(F, f"conv_transpose{dims}d"), stride=2, padding=(size - 1) // 2), [images, weight]
    options = {"stride": stride, "padding": dilation * (size // 2), "dilation": dilation, "groups": groups}
    return partial(getattr(F, f"conv{dims}d"), **options), [
        images,
        draw.tensor(after, before // groups, *[size] * dims),
    ]


def _product(draw: _Draws) -> Layer:
    if draw.random() < 0.25:
        count, length, head = draw.width(8, 4096), draw.width(32, 2048), draw.choice([32, 64, 64, 80, 128])
        if count * length**2 > _MAX_ELEMENTS:
            raise OverflowError
        return torch.bmm, [draw.tensor(count, length, head), draw.tensor(count, length, head).mT]
    rows, before, after = draw.width(8, 200_000), draw.width(64, 16_384), draw.width(32, 60_000)
    draw.limit(2 * rows * before * after)
    draw.tensor(rows, after)
    return F.linear, [draw.tensor(rows, before), draw.tensor(after, before), *[draw.tensor(after)] * draw.randrange(2)]


def _attention(draw: _Draws) -> Layer:
    length, heads, head = (
        draw.width(32, 8192),
        draw.choice([4, 8, 12, 16, 32]),
        draw.choice([32, 64, 64, 64, 96, 128, 128]),
    )
    batch = max(1, draw.between(2e3, 1e5) // length)
    draw.limit(4 * batch * heads * length**2 * head)
    backends = [SDPBackend.EFFICIENT_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]
    backend = backends[0] if draw.dtype == torch.float32 else draw.choice(backends)
    kind = draw.choice(["full", "causal"] + ["masked"] * (backend != SDPBackend.FLASH_ATTENTION))
    mask = draw.tensor(batch, 1, length, length) if kind == "masked" else None
    dropout = draw.choice([0.0, 0.0, 0.1])

    def attend(*three: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return F.scaled_dot_product_attention(*three, mask, dropout, kind == "causal")

    return attend, [draw.tensor(batch, length, heads, head).transpose(1, 2) for _ in range(3)]


def _on_images(draw: _Draws) -> Layer:
    channels = max(8, draw.width(16, 2048) // 8 * 8)
    images, norm = draw.images(channels), partial(nn.BatchNorm2d, channels, device="cuda")
    like = {"device": "cuda", "dtype": draw.dtype}
    labels = torch.randint(8, (len(images), *images.shape[2:]), device="cuda")
    layers: list[Callable[..., Any]] = [
        norm(), norm(), norm(), nn.GroupNorm(8, channels, **like), nn.InstanceNorm2d(channels, affine=True, **like),
        nn.MaxPool2d(2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2), nn.AdaptiveAvgPool2d(1), nn.AdaptiveAvgPool2d(3),
        nn.Upsample(scale_factor=2), nn.Upsample(scale_factor=2, mode="bilinear"), nn.ReflectionPad2d(1),
        nn.ZeroPad2d(1), nn.PixelShuffle(2), nn.PReLU(channels, **like), nn.LeakyReLU(), nn.Hardswish(), nn.Mish(),
        nn.Softmax(1), lambda x: torch.cat([x, x], 1), lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
        lambda x: x.permute(0, 2, 3, 1).contiguous(), lambda x: x.roll((1, 1), (2, 3)), lambda x: x.flip(3),
        lambda x: F.cross_entropy(x, labels), lambda x: F.mse_loss(x, x.detach() + 1), lambda x: x[:, :, 1:].clone(),
    ]  # fmt: skip
    if draw.is_typical:
        layers = [norm(), norm(), nn.GroupNorm(draw.choice([8, 16, 32, 32]), channels, **like)]
    return draw.choice(layers), [images]


def _on_rows(draw: _Draws) -> Layer:
    width = draw.width(32, 60_000 if draw.random() < 0.3 else 8192)
    rows = draw.tensor(max(2, draw.between(1e5, 3e8) // width), width)
    like = {"device": "cuda", "dtype": draw.dtype}
    labels = torch.randint(width, (len(rows),), device="cuda")
    picked = torch.randint(len(rows), (min(len(rows), draw.between(256, 65_536)),), device="cuda")
    layers: list[Callable[..., Any]] = [
        nn.LayerNorm(width, **like), nn.LayerNorm(width, **like), nn.RMSNorm(width, **like), nn.Softmax(-1),
        nn.BatchNorm1d(width, device="cuda"), nn.Dropout(0.1), nn.GELU(), nn.GELU("tanh"), nn.SiLU(), nn.Tanh(),
        lambda x: F.cross_entropy(x, labels), lambda x: F.embedding(picked, x), lambda x: x[picked], F.normalize,
        lambda x: x.index_select(0, picked), lambda x: x.gather(1, labels[:, None]), lambda x: x.topk(5).values,
        lambda x: x.max(1).values, lambda x: x.t().contiguous(), lambda x: x.masked_fill(x > 0, 0), torch.sum,
        lambda x: x.float().pow(2).mean(-1), lambda x: x.cumsum(1), lambda x: x.logsumexp(1), lambda x: x.var(0),
        lambda x: torch.cat(x.chunk(2, 1)[::-1], 1), lambda x: torch.where(x > 0, x, x.exp()), lambda x: x + x[0],
    ]  # fmt: skip
    return draw.choice(layers), [rows]


def _recurrent(draw: _Draws) -> Layer:
    width, kind = draw.width(64, 2048), draw.choice([nn.LSTM, nn.LSTM, nn.GRU])
    before, layers, both_ways = draw.choice([width, draw.width(16, 1024)]), draw.randint(1, 3), draw.random() < 0.4
    dtype = torch.float16 if draw.dtype == torch.bfloat16 else draw.dtype
    rnn = kind(before, width, layers, bidirectional=both_ways, device="cuda", dtype=dtype)
    return lambda x: rnn(x)[0], [draw.tensor(draw.between(16, 64), draw.width(8, 512), before).to(dtype)]


_KINDS = {_convolution: 8, _product: 4, _attention: 1, _on_images: 4, _on_rows: 4, _recurrent: 0.3}


def run_layers(seed: int, count: int, is_typical: bool) -> None:
    """Run random layers forward and backward. The same seed gives the same ones."""
    draw = _Draws(seed)
    draw.is_typical, kinds = is_typical, {_convolution: 4.0, _on_images: 1.0} if is_typical else _KINDS
    for _ in range(count):
        precision = draw.choice(["float32", "tf32", "tf32", "float16", "bfloat16"])
        torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = precision == "tf32"
        draw.dtype = getattr(torch, precision, torch.float32)
        # Too large a draw is left out, and so is one that torch has no kernel for.
        with contextlib.suppress(OverflowError, RuntimeError, ValueError):
            layer, inputs = draw.choices(list(kinds), list(kinds.values()))[0](draw)
            result = layer(*(tensor.requires_grad_() for tensor in inputs))
            result.backward(torch.randn_like(result))
