"""The network that a host is timed with. `tools/step_times` times it too, on the host that the costs were fitted to."""

from __future__ import annotations

from torch import Tensor, nn

INPUT_SHAPE = (4, 32, 4, 4)


class TinyNetwork(nn.Module):
    """The usual layers, so small that no GPU is slower than its host."""

    def __init__(self) -> None:
        super().__init__()
        blocks = [(nn.Conv2d(32, 32, 3, padding=1, bias=False), nn.BatchNorm2d(32), nn.ReLU()) for _ in range(12)]
        self.features = nn.Sequential(*(layer for block in blocks for layer in block))
        self.encoder = nn.Sequential(*(nn.TransformerEncoderLayer(32, 2, 64, batch_first=True) for _ in range(4)))

    def forward(self, images: Tensor) -> Tensor:
        tokens: Tensor = self.encoder(self.features(images).flatten(2).transpose(1, 2))
        return tokens.mean(1)
