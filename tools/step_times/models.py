"""Builds the networks that are timed, each with a batch of random data and its loss."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from dpdoctor.calibration.network import INPUT_SHAPE, TinyNetwork


class Task(NamedTuple):
    model: nn.Module
    batch: list[Tensor]
    loss: Callable[..., Tensor]


def _classify(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    scores = model(inputs)
    return F.cross_entropy(scores["out"] if isinstance(scores, dict) else scores, labels)


def _labelled(model: nn.Module, *shape: int, each_pixel: bool = False) -> Task:
    labels = torch.randint(10, (shape[0], *shape[2:]) if each_pixel else shape[:1])
    return Task(model, [torch.zeros(shape).uniform_(-2, 2), labels], _classify)


def _torchvision(name: str, batch: int, size: int) -> Task:
    import torchvision

    options: dict[str, Any] = {"image_size": size} if name.startswith("vit") else {}
    segments = name in torchvision.models.list_models(torchvision.models.segmentation)
    with torch.device("cuda"):
        model = torchvision.models.get_model(name, **options, **({"weights_backbone": None} if segments else {}))
    frames = [16] if name in torchvision.models.list_models(torchvision.models.video) else []
    return _labelled(model, batch, 3, *frames, size, size, each_pixel=segments)


def _timm(name: str, batch: int, size: int) -> Task:
    import timm

    return _labelled(timm.create_model(name).cuda(), batch, 3, size, size)


def _transformers(name: str, batch: int, size: int) -> Task:
    """`name` is the model's type, its width and its depth, as in `llama-1024-8`."""
    import transformers

    kind, *numbers = name.split("-")
    width, depth = map(int, numbers)
    sizes = {"hidden_size": width, "num_hidden_layers": depth, "num_attention_heads": width // 64}
    sizes |= {"intermediate_size": 4 * width, "max_position_embeddings": size + 2, "use_cache": False}
    sizes |= {"num_key_value_heads": width // 64, "head_dim": 64} if kind in ("llama", "qwen3", "gemma", "olmo") else {}
    if kind == "t5":
        sizes = {"d_model": width, "d_ff": 4 * width, "num_layers": depth, "num_decoder_layers": depth}
        sizes |= {"num_heads": width // 64, "decoder_start_token_id": 0}
    config = transformers.AutoConfig.for_model(kind, vocab_size=32_000, pad_token_id=0, **sizes)
    masked = kind in ("bert", "roberta", "electra", "albert")
    head = "MaskedLM" if masked else "Seq2SeqLM" if kind in ("t5", "bart") else "CausalLM"
    with torch.device("cuda"):
        model = getattr(transformers, f"AutoModelFor{head}").from_config(config)
    return Task(model, [torch.randint(5, 32_000, (batch, size))], lambda model, ids: model(ids, labels=ids).loss)


class Recurrent(nn.Module):
    def __init__(self, kind: str, width: int, depth: int) -> None:
        super().__init__()
        self.rnn = getattr(nn, kind)(width, width, depth, batch_first=True, bidirectional=kind == "GRU")
        self.out = nn.Linear(width * (1 + self.rnn.bidirectional), 10)

    def forward(self, sequences: Tensor) -> Any:
        return self.out(self.rnn(sequences)[0].mean(1))


class CellLoop(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.cell, self.out = nn.GRUCell(width, width), nn.Linear(width, 10)

    def forward(self, sequences: Tensor) -> Any:
        state = None
        for item in sequences.unbind(1):
            state = self.cell(item, state)
        return self.out(state)


class UNet(nn.Module):
    def __init__(self, width: int, depth: int) -> None:
        super().__init__()
        widths = [width << level for level in range(depth)]
        self.down = nn.ModuleList(map(self._stage, [3, *widths], widths))
        self.grow = nn.ModuleList(nn.ConvTranspose2d(2 * each, each, 2, 2) for each in widths[-2::-1])
        self.up = nn.ModuleList(self._stage(2 * each, each) for each in widths[-2::-1])
        self.out = nn.Conv2d(width, 10, 1)

    @staticmethod
    def _stage(before: int, after: int) -> nn.Module:
        layers = [(nn.Conv2d(each, after, 3, padding=1), nn.GroupNorm(8, after), nn.SiLU()) for each in (before, after)]
        return nn.Sequential(*layers[0], *layers[1])

    def forward(self, images: Tensor) -> Any:
        skips = [self.down[0](images)]
        for stage in self.down[1:]:
            skips.append(stage(F.max_pool2d(skips[-1], 2)))
        features = skips.pop()
        for grow, stage in zip(self.grow, self.up, strict=True):
            features = stage(torch.cat([grow(features), skips.pop()], 1))
        return self.out(features)


def _own(name: str, batch: int, size: int) -> Task:
    if name == "probe":
        return _labelled(TinyNetwork().cuda(), *INPUT_SHAPE)
    kind, *numbers = name.split("-")
    width, depth = map(int, numbers)
    with torch.device("cuda"):
        model: nn.Module
        if kind == "unet":
            model, shape = UNet(width, depth), [3, size, size]
        elif kind == "mlp":
            blocks = [(nn.Linear(width, width), nn.LayerNorm(width), nn.GELU(), nn.Dropout(0.1)) for _ in range(depth)]
            model, shape = nn.Sequential(*(layer for block in blocks for layer in block)), [width]
        elif kind == "encoder":
            layer = nn.TransformerEncoderLayer(width, width // 64, 4 * width, batch_first=True)
            model, shape = nn.Sequential(nn.TransformerEncoder(layer, depth), nn.Flatten()), [size, width]
        else:
            model, shape = CellLoop(width) if kind == "cell" else Recurrent(kind, width, depth), [size, width]
    return _labelled(model, batch, *shape, each_pixel=kind == "unet")


def build(name: str, batch: int, size: int) -> Task:
    """`name` is a library and a model, as in `timm:resnet26`. `size` is an image's side or a sequence's length."""
    library, model = name.split(":")
    return {"torchvision": _torchvision, "timm": _timm, "hf": _transformers, "own": _own}[library](model, batch, size)
