"""Runs ops and layers on the CPU and on a GPU, forward and backward, and compares the two.

Shapes and types must agree. So must the results' values, which are small enough to be computed, and with
`--values real` the gradients'.
"""

import copy
import functools
import gc
import os

import torch
import torch.nn.functional as F
from checks import main
from torch import nn
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

REAL_GRADIENTS = os.environ.get("REAL_GRADIENTS") == "1"


def labels(x, *shape, high=4):
    return (torch.arange(torch.Size(shape).numel()) * 7 % high).view(shape).to(x.device)


def square(x):
    return x[0, 0] @ x[0, 0].T + 6 * torch.eye(6, device=x.device)


def assigned(x):
    y = x.clone()
    y[y > 0.5] = 0
    y[:, 1, ::2] = x[:, 0, 1::2] * 2
    y[labels(x, 2, high=2), labels(x, 2)] += 1
    return y


def penalty(x):
    (slope,) = torch.autograd.grad(F.conv2d(x, x[:, :, :3, :3]).tanh().sum(), x, create_graph=True)
    return slope if REAL_GRADIENTS else slope * 0


def packed(layer, x):
    sequences = nn.utils.rnn.pack_padded_sequence(x[0], [2, 6, 3, 3], batch_first=True, enforce_sorted=False)
    output, state = layer(sequences)
    return output.data, state


def in_inference(layer, x, **masks):
    with torch.no_grad():
        return layer.eval()(x, **masks)


# Each takes a tensor of shape (2, 4, 6, 6).
OPS = {
    "arithmetic": lambda x: (x + 1, 2 - x, x * x[0], x / 3, x**2, 2**x, x % 0.3, x.lerp(x[0], 0.3)),
    "promotion": lambda x: (x + x.double(), (x > 0) * 2.5, x.long() / 2, (x > 0).sum(1), x.half() * x.sum()),
    "functions": lambda x: (x.exp(), x.abs().log(), x.erf(), x.atan2(x.flip(0)), x.clamp(-1, 1), x.abs().lgamma()),
    "activations": lambda x: [f(x) for f in (F.gelu, F.silu, F.mish, F.elu, F.hardswish, F.logsigmoid, F.glu)],
    "logic": lambda x: ((x > 0) & (x < 1), (x > 0).any(1), x.isnan().all(), x.where(x > 0, 0.0), labels(x, 4) << 1),
    "reductions": lambda x: (x.mean((0, 2)), x.var(1), x.amax(2), x.prod(1), x.logsumexp(3), x.norm(1), x.max()),
    "order": lambda x: (x.sort(1), x.topk(2), x.max(1), x.median(), x.kthvalue(2), x.argmin(0), x.quantile(0.3, 1)),
    "scans": lambda x: (x.cumsum(1), x.cumprod(2), x.cummax(3), x.logcumsumexp(1), x.diff()),
    "joining": lambda x: (torch.cat([x, x.mT], 1), torch.stack(x.unbind(1)), x.repeat(2, 1, 1, 1), x.split(3, 1)),
    "moving": lambda x: (x.roll((1, 2), (2, 3)), x.rot90(), x.tril(), x.diagonal(0, 2, 3), x.unfold(2, 2, 2)),
    "indexing": lambda x: (x[:, [0, 2], [1, 1]], x.gather(1, labels(x, 2, 2, 6, 6)), x.index_select(1, labels(x, 9))),
    "assigning": assigned,
    "scattering": lambda x: (
        x.scatter_add(1, labels(x, 2, 4, 6, 6), x),
        x.scatter_reduce(1, labels(x, 2, 4, 6, 6), x * 2, "amax"),
        x.index_add(1, labels(x, 4), x),
        x.masked_scatter(x > 0, x),
    ),
    "selecting": lambda x: (x[x > 0], x.masked_select(x > 1), (x > 0).nonzero(), x.repeat_interleave(labels(x, 4), 1)),
    "counting": lambda x: (x.long().unique(return_inverse=True), labels(x, 9).bincount(), x.detach().histc(4)),
    "searching": lambda x: (torch.bucketize(x, labels(x, 1)), torch.isin(x.long(), labels(x, 2)), x.count_nonzero()),
    "products": lambda x: (x @ x, x[0, 0] @ x[0, 0, 0], torch.einsum("abcd,abed->ace", x, x), x[0].baddbmm(x[0], x[1])),
    "distances": lambda x: (torch.cdist(x[0], x[1]), F.pdist(x[0, 0]), F.cosine_similarity(x, x.mT), F.normalize(x)),
    "factorising": lambda x: (square(x).inverse(), torch.linalg.cholesky(square(x)), square(x).logdet()),
    "spectra": lambda x: (torch.linalg.svdvals(x), torch.linalg.eigvalsh(square(x)), torch.linalg.matrix_exp(x)),
    "fourier": lambda x: (torch.fft.irfft2(torch.fft.rfft2(x) * 2), torch.fft.ifft(x).imag, torch.fft.hfft(x + 0j)),
    "stft": lambda x: torch.stft(x.flatten(1), 16, window=x.new_ones(16), return_complex=True).abs(),
    "complex": lambda x: torch.view_as_real(torch.polar(x.abs(), x) * torch.complex(x, x.mT).conj()),
    "conjugate_on_host": lambda x: torch.complex(x, x).conj().cpu().imag.to(x.device),
    "softmax": lambda x: (x.softmax(1), x.mT.log_softmax(3), x.half().softmax(1, torch.float32)),
    "pooling": lambda x: (F.max_pool2d(x, 2), F.avg_pool2d(x, 3, 2, 1), F.max_pool3d(x, 2), F.max_pool1d(x[0], 2)),
    "adaptive_pooling": lambda x: (F.adaptive_avg_pool2d(x, 4), F.adaptive_max_pool2d(x, 3)),
    "unpooling": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2),
    "resizing": lambda x: [F.interpolate(x, scale_factor=1.5, mode=m) for m in ("nearest", "bilinear", "bicubic")],
    "padding": lambda x: [F.pad(x, (1, 2, 0, 1), mode) for mode in ("constant", "reflect", "replicate", "circular")],
    "patches": lambda x: (F.fold(F.unfold(x, 2), 6, 2), F.pixel_shuffle(x, 2), F.channel_shuffle(x, 2)),
    "warping": lambda x: F.grid_sample(x, F.affine_grid(x[:, 0, :2, :3], x.shape, False), align_corners=False),
    "class_losses": lambda x: (
        F.cross_entropy(x, labels(x, 2, 6, 6), ignore_index=1, label_smoothing=0.1),
        F.cross_entropy(x[0, 0], labels(x, 6), x.detach()[0, 0, 0].abs(), reduction="none"),
        F.multi_margin_loss(x[0, 0], labels(x, 6)),
    ),
    "pair_losses": lambda x: [
        loss(x.sigmoid(), x.detach().mT.sigmoid())
        for loss in (F.mse_loss, F.smooth_l1_loss, F.binary_cross_entropy, F.binary_cross_entropy_with_logits)
    ],
    "ctc": lambda x: F.ctc_loss(x.view(12, 2, 12).log_softmax(2), labels(x, 2, 3) + 1, [12, 10], [3, 2]),
    "attention": lambda x: F.scaled_dot_product_attention(x.mT[..., :4].contiguous(), x[..., :4], x[..., 2:]),
    "masked_attention": lambda x: F.scaled_dot_product_attention(*[x[..., :4]] * 3, x[:1, :1]),
    "embedding": lambda x: F.embedding(labels(x, 3, 3), x[0, 0], padding_idx=1),
    "embedding_bag": lambda x: [
        F.embedding_bag(labels(x, 7), x[0, 0], torch.tensor([0, 2, 2], device=x.device), mode=mode)
        for mode in ("sum", "mean", "max")
    ],
    "sparse_product": lambda x: torch.sparse.mm(x.detach()[0, 0].relu().to_sparse(), x[1, 1]),
    "double_backward": penalty,
    "checkpoint": lambda x: checkpoint(lambda y: (y @ y).sin(), x, use_reentrant=False),
}

# A layer, and how to call it if not on the tensor itself.
LAYERS = {
    "conv1d": (nn.Conv1d(6, 4, 3, 2, 1), lambda layer, x: layer(x[0])),
    "conv2d": (nn.Conv2d(4, 6, 3, padding=2, dilation=2, groups=2), None),
    "conv3d": (nn.Conv3d(2, 3, 2, bias=False), None),
    "channels_last": (nn.Conv2d(4, 4, 3).to(memory_format=torch.channels_last), None),
    "conv_transpose": (nn.ConvTranspose2d(4, 2, 3, 2, 1, 1), None),
    "batch_norm": (nn.BatchNorm2d(4), lambda layer, x: (layer(x.mT), layer.running_mean, layer.running_var)),
    "frozen_batch_norm": (nn.BatchNorm2d(4).eval(), None),
    "other_norms": (nn.Sequential(nn.GroupNorm(2, 4), nn.InstanceNorm2d(4), nn.LayerNorm(6), nn.RMSNorm(6)), None),
    "weight_norm": (nn.utils.parametrizations.weight_norm(nn.Linear(6, 3)), None),
    "prelu": (nn.PReLU(4), None),
    "bilinear": (nn.Bilinear(6, 6, 2), lambda layer, x: layer(x, x)),
    "lstm": (nn.LSTM(6, 5, 2, bidirectional=True, batch_first=True), lambda layer, x: layer(x[0])),
    "projected_lstm": (nn.LSTM(6, 5, proj_size=3), lambda layer, x: layer(x[0])),
    "packed_gru": (nn.GRU(6, 5), packed),
    "packed_lstm": (nn.LSTM(6, 5), packed),
    "lstm_cell": (nn.LSTMCell(6, 5), lambda layer, x: layer(x[0, 0], layer(x[0, 1]))),
    "gru_cell": (nn.GRUCell(6, 5), lambda layer, x: layer(x[0, 0], layer(x[0, 1]))),
    "sparse_embedding": (nn.Embedding(9, 3, sparse=True), lambda layer, x: layer(labels(x, 7))),
    "sparse_bag": (nn.EmbeddingBag(9, 3, sparse=True), lambda layer, x: layer(labels(x, 2, 3))),
    "transformer": (nn.TransformerDecoderLayer(8, 2, 8, 0.0), lambda layer, x: layer(*[x.view(9, 4, 8)] * 2)),
    "encoder_inference": (
        nn.TransformerEncoderLayer(16, 2, 8, batch_first=True),
        lambda layer, x: [
            in_inference(layer, x.view(2, 9, 16), **masks)
            for masks in ({}, {"src_key_padding_mask": labels(x, 2, 9) == 3}, {"src_mask": labels(x, 9, 9) == 3})
        ],
    ),
}
PAIRS = {**{name: (nn.Identity(), lambda _, x, op=op: op(x)) for name, op in OPS.items()}, **LAYERS}


def outcome(device, layer, call):
    x = torch.randn(2, 4, 6, 6, generator=torch.Generator().manual_seed(0)).to(device).requires_grad_()
    layer = copy.deepcopy(layer).to(device)
    results = tree_leaves(call(layer, x) if call else layer(x))
    learning = [result for result in results if result.requires_grad]
    if learning:
        sum(result.float().sin().sum() for result in learning).backward()
    return results, [leaf.grad for leaf in (x, *layer.parameters()) if leaf.grad is not None]


def assert_same(found, expected, values=True):
    assert [(t.shape, t.dtype, t.layout) for t in found] == [(t.shape, t.dtype, t.layout) for t in expected]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.is_cuda
        if values:
            torch.testing.assert_close(ours.cpu().to_dense(), theirs.to_dense(), atol=2e-3, rtol=2e-3)


def compare(layer, call):
    found, expected = outcome("cuda:1", layer, call), outcome("cpu", layer, call)
    assert all(tensor.get_device() == 1 for tensor in tree_leaves(found))
    assert_same(found[0], expected[0])
    assert_same(found[1], expected[1], REAL_GRADIENTS)


def check_the_parts_of_synchronised_batch_norm():
    x, incoming, weight = torch.randn(6, 3, 4), torch.randn(6, 3, 4), torch.rand(3)
    expected = F.batch_norm(x.requires_grad_(), None, None, weight, training=True)
    expected.backward(incoming)

    whole, incoming, weight = x.detach().cuda(), incoming.cuda(), weight.cuda()
    counts = torch.tensor([16.0, 8.0], device="cuda")
    halves = map(torch.stack, zip(*(torch.batch_norm_stats(part, 1e-5) for part in whole.split(4)), strict=True))
    statistics = torch.batch_norm_gather_stats_with_counts(whole, *halves, None, None, 0.1, 1e-5, counts)
    sums = torch.batch_norm_backward_reduce(incoming, whole, *statistics, weight, True, True, True)
    gradient = torch.batch_norm_backward_elemt(incoming, whole, *statistics, weight, *sums[:2], counts.int())
    assert_same([torch.batch_norm_elemt(whole, weight, None, *statistics, 1e-5), gradient], [expected, x.grad])


def check_no_op_keeps_a_tensor_alive():
    def held():
        torch._C._cuda_clearCublasWorkspaces()
        return torch.cuda.memory_allocated(1)

    gc.collect()
    gc.disable()
    try:
        for name, (layer, call) in PAIRS.items():
            before = held()
            outcome("cuda:1", layer, call)
            assert held() == before, name
    finally:
        gc.enable()


def trained(device, make_optimizer, wrap=lambda model: model):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Flatten(), nn.Linear(64, 2)).to(device)
    optimizer, scaler = make_optimizer(model.parameters(), lr=0.01), torch.amp.GradScaler(device, 8.0)
    for _ in range(3):
        optimizer.zero_grad()
        scaler.scale(wrap(model)(torch.randn(6, 1, 6, 6).to(device)).square().mean()).backward()
        scaler.step(optimizer)
        scaler.update()
    return list(model.parameters())


def check_training():
    for kind in (torch.optim.SGD, torch.optim.AdamW, functools.partial(torch.optim.Adam, fused=True)):
        assert_same(trained("cuda", kind, nn.DataParallel), trained("cpu", kind), REAL_GRADIENTS)


if __name__ == "__main__":
    main(globals(), {name: functools.partial(compare, *pair) for name, pair in PAIRS.items()})
