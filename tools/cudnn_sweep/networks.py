"""Runs a training step of whole networks, to learn how much a wrong workspace moves their peaks.

None of these networks is among those that the shapes tool draws from. Needs torchvision and a GPU.
"""

import argparse
import itertools
import json
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import torchvision  # type: ignore[import-not-found]
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

from .measure import Case, measure_batch


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...], dimensions: int = 2) -> None:
        super().__init__()
        conv, upsample = getattr(nn, f"Conv{dimensions}d"), getattr(nn, f"ConvTranspose{dimensions}d")

        def block(inputs: int, outputs: int) -> nn.Module:
            first, second = conv(inputs, outputs, 3, padding=1), conv(outputs, outputs, 3, padding=1)
            return nn.Sequential(first, nn.ReLU(inplace=True), second, nn.ReLU(inplace=True))

        rising = list(itertools.pairwise(reversed(widths)))
        self.down = nn.ModuleList(block(*pair) for pair in itertools.pairwise((3, *widths)))
        self.upsample = nn.ModuleList(upsample(wide, narrow, 2, 2) for wide, narrow in rising)
        self.up = nn.ModuleList(block(2 * narrow, narrow) for _, narrow in rising)
        self.pool, self.head = getattr(nn, f"MaxPool{dimensions}d")(2), conv(widths[0], 2, 1)

    def forward(self, x: torch.Tensor) -> Any:
        skips: list[torch.Tensor] = []
        for stage in self.down:
            skips.append(stage(self.pool(skips[-1]) if skips else x))
        x = skips.pop()
        for upsample, stage in zip(self.upsample, self.up, strict=True):
            x = stage(torch.cat([upsample(x), skips.pop()], 1))
        return self.head(x)


def chain(layer: Callable[..., nn.Module], widths: tuple[int, ...], *geometry: int) -> nn.Module:
    pairs = itertools.pairwise(widths)
    return nn.Sequential(*(nn.Sequential(layer(*pair, *geometry), nn.ReLU()) for pair in pairs))


def stock(name: str, **options: Any) -> Callable[[], nn.Module]:
    return partial(torchvision.models.get_model, name, **options)


IMAGE = (3, 224, 224)
# name: (constructor, one sample's shape, batches)
NETWORKS: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...], tuple[int, ...]]] = {
    "googlenet": (stock("googlenet", init_weights=False), IMAGE, (16, 64)),
    "inception_v3": (stock("inception_v3", init_weights=False), (3, 299, 299), (8, 32)),
    "mnasnet": (stock("mnasnet1_0"), IMAGE, (16, 64)),
    "regnet_x": (stock("regnet_x_800mf"), IMAGE, (16, 64)),
    "efficientnet_b3": (stock("efficientnet_b3"), (3, 300, 300), (4, 16)),
    "s3d": (stock("s3d"), (3, 16, 224, 224), (2, 4)),
    "fcn": (stock("fcn_resnet50", weights_backbone=None), (3, 384, 384), (2, 8)),
    "deeplab": (stock("deeplabv3_mobilenet_v3_large", weights_backbone=None), (3, 512, 512), (2, 8)),
    "unet": (partial(UNet, (64, 128, 256, 512)), (3, 256, 256), (2, 8)),
    "narrow_unet": (partial(UNet, (16, 32, 64, 128)), (3, 256, 384), (4, 16)),
    "unet_3d": (partial(UNet, (16, 32, 64), 3), (3, 64, 64, 64), (1, 4)),
    "generator": (
        partial(chain, nn.ConvTranspose2d, (512, 256, 128, 64, 3), 4, 2, 1),
        (512, 4, 4),
        (32, 128),
    ),
    "discriminator": (partial(chain, nn.Conv2d, (3, 64, 128, 256, 512), 4, 2, 1), (3, 128, 128), (32, 128)),
    "super_resolution": (partial(chain, nn.Conv2d, (3, *[64] * 8, 3), 3, 1, 1), (3, 96, 96), (8, 32)),
    "speech": (partial(chain, nn.Conv1d, (80, *[384] * 5), 5, 1, 2), (80, 800), (8, 32)),
}


class Timeline(TorchDispatchMode):
    """Notes what is allocated after each op. A workspace comes on top of that."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.floor = 0
        self.held: dict[str, dict[str, int]] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        held = torch.cuda.memory_allocated()
        self.floor = max(self.floor, held)
        if func is torch.ops.aten.convolution.default:
            self.note(args[0], args[1], result, args[3:9], ["forward"], held)
        elif func is torch.ops.aten.convolution_backward.default:
            directions = list(itertools.compress(["input", "weight"], args[10]))
            self.note(args[1], args[2], args[0], args[4:10], directions, held)
        return result

    def note(self, x: Any, weight: Any, output: Any, geometry: Any, directions: list[str], held: int) -> None:
        stride, padding, dilation, transposed, _, groups = geometry
        height = [1] if x.dim() == 3 else []
        shapes = {"input": x.shape, "weight": weight.shape, "output": output.shape}
        case: Case = {name: [*shape[:2], *height, *shape[2:]] for name, shape in shapes.items()}
        case.update(stride=height + stride, padding=[0] * len(height) + padding, dilation=height + dilation)
        case.update(groups=groups, transposed=transposed, dtype=str(x.dtype).removeprefix("torch."))
        case.update(channels_last=x.dim() > 3 and not (x.is_contiguous() and weight.is_contiguous()))
        most = self.held.setdefault(json.dumps(case), {})
        most.update({direction: max(held, most.get(direction, 0)) for direction in directions})


def run_step(name: str, batch: int, half: bool) -> Timeline:
    build, shape, _ = NETWORKS[name]
    with torch.device("cuda"):
        model, x = build(), torch.zeros(batch, *shape)
    timeline = Timeline()
    with timeline:
        with torch.autocast("cuda", enabled=half):
            output = model(x)
        if not isinstance(output, torch.Tensor):
            output = output["out"] if isinstance(output, dict) else output[0]
        output.square().mean().backward()
    return timeline


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--shard", type=int, nargs=2, default=(0, 1), metavar=("INDEX", "COUNT"))
    index, count = parser.parse_args().shard
    for name in list(NETWORKS)[index::count]:
        for batch, half in itertools.product(NETWORKS[name][2], (False, True)):
            timeline = run_step(name, batch, half)
            layers = measure_batch([{**json.loads(case), "held": held} for case, held in timeline.held.items()])
            step = {"network": name, "batch": batch, "half": half, "floor": timeline.floor, "layers": layers}
            print(json.dumps(step, separators=(",", ":")), flush=True)


if __name__ == "__main__":
    main()
