"""Trains one of a few kinds of network that the cases lack."""

import sys
from typing import Any

import torch
from torch import nn


def vgg() -> nn.Module:
    layers: list[nn.Module] = []
    channels = 3
    for width in (64, 128, 256, 512, 512):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.ReLU(), nn.Conv2d(width, width, 3, padding=1)]
        layers += [nn.ReLU(), nn.MaxPool2d(2)]
        channels = width
    return nn.Sequential(*layers, nn.Flatten(), nn.Linear(512 * 16, 1024), nn.ReLU(), nn.Linear(1024, 10))


def mobile() -> nn.Module:
    layers: list[nn.Module] = [nn.Conv2d(3, 32, 3, 2, 1)]
    channels = 32
    for width, stride in [(64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1), (1024, 2)]:
        layers += [nn.Conv2d(channels, channels, 3, stride, 1, groups=channels), nn.BatchNorm2d(channels), nn.ReLU()]
        layers += [nn.Conv2d(channels, width, 1), nn.BatchNorm2d(width), nn.ReLU()]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 10))


class Lstm(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.rnn, self.out = nn.LSTM(256, 1024, 2, batch_first=True), nn.Linear(1024, 10)

    def forward(self, sequences: torch.Tensor) -> Any:
        return self.out(self.rnn(sequences)[0][:, -1])


class Cell(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.read, self.carry, self.out = nn.Linear(32, 128), nn.Linear(128, 128), nn.Linear(128, 10)

    def forward(self, sequences: torch.Tensor) -> Any:
        state = sequences.new_zeros(len(sequences), 128)
        for item in sequences.unbind(1):
            state = (self.read(item) + self.carry(state)).tanh()
        return self.out(state)


class Encoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.body = nn.TransformerEncoder(nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True), 6)
        self.out = nn.Linear(768, 10)

    def forward(self, sequences: torch.Tensor) -> Any:
        with torch.autocast("cuda", torch.bfloat16):
            return self.out(self.body(sequences).mean(1)).float()


def narrow() -> nn.Module:
    blocks = [part for _ in range(40) for part in (nn.Linear(64, 64), nn.LayerNorm(64), nn.GELU())]
    return nn.Sequential(*blocks, nn.Linear(64, 10))


NETWORKS = {
    "vgg": (vgg, (64, 3, 128, 128)),
    "mobile": (mobile, (128, 3, 160, 160)),
    "lstm": (Lstm, (128, 100, 256)),
    "cell": (Cell, (64, 60, 32)),
    "encoder": (Encoder, (64, 256, 768)),
    "narrow": (narrow, (256, 64)),
}

if __name__ == "__main__":
    build, shape = NETWORKS[sys.argv[1]]
    model = nn.DataParallel(build()).cuda()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.001, momentum=0.9)
    for _ in range(12):
        loss = nn.functional.cross_entropy(model(torch.randn(*shape)), torch.randint(10, shape[:1]).cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(loss.item())
