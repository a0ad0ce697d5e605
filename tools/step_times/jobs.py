"""The jobs that are timed, as arguments of `train.py`. No network of a check is among those that are fitted to."""

import math
import random
from pathlib import Path

DATA = Path(__file__).with_name("data")

# The job that `dpdoctor calibrate` times a host with.
PROBE = "own:probe 4 4 adamw"

_CONVOLUTIONAL = [
    "torchvision:alexnet", "torchvision:vgg11_bn", "torchvision:vgg13", "torchvision:resnet18", "timm:resnet26d",
    "torchvision:mobilenet_v2", "torchvision:mnasnet1_0", "torchvision:shufflenet_v2_x1_0", "timm:regnetx_016",
    "torchvision:squeezenet1_1", "timm:seresnet33ts", "timm:rexnet_100", "timm:cspdarknet53", "timm:xception41",
    "timm:poolformer_s12", "timm:dla46x_c", "timm:ese_vovnet19b_dw", "timm:focalnet_tiny_srf", "timm:pvt_v2_b1",
    "torchvision:lraspp_mobilenet_v3_large",
]  # fmt: skip
_OF_FIXED_SIZE = ["timm:deit_tiny_patch16_224", "timm:mixer_s16_224", "timm:pit_s_224"]
_SEQUENTIAL = ["hf:opt", "hf:gpt_neox", "hf:olmo", "hf:electra", "hf:phi", "own:encoder"]
_PRECISIONS = ["", "", "tf32", "bf16", "bf16", "fp16", "ieee"]
_OPTIMIZERS = ["", "adamw", "adamw clip", "fused"]


def _drawn(draw: random.Random, name: str, pixels: float, tokens: float, width: int, depth: int) -> str:
    options = [draw.choice(_PRECISIONS), draw.choice(_OPTIMIZERS)]
    if name in _SEQUENTIAL:
        size = draw.choice([64, 128, 256, 512, 1024]) if tokens > 1024 else 32
        options[0] = draw.choice([options[0], options[0], "pure"])
        job = f"{name}-{width}-{depth} {max(2, int(tokens / size))} {size}"
    else:
        size = 224 if name in _OF_FIXED_SIZE else draw.choice([64, 96, 128, 224, 224, 256, 384]) if pixels > 1e5 else 64
        options.append("nhwc" if name in _CONVOLUTIONAL and draw.random() < 0.3 else "")
        job = f"{name} {min(512, max(2, int(pixels / size**2) // 8 * 8))} {size}"
    return " ".join(filter(None, [job, *options]))


def kernel_sweep() -> list[str]:
    """Return the jobs whose ops the kernel model is fitted to. The compiled ones start together, as they are slow."""
    draw, jobs = random.Random(0), []
    for turn in range(4):
        for name in _CONVOLUTIONAL + _OF_FIXED_SIZE + _SEQUENTIAL:
            scale = math.exp(draw.uniform(-3, 0))
            jobs.append(_drawn(draw, name, 6e6 * scale, 24_000 * scale, draw.choice([256, 512, 768, 1024, 2048]), 2))
        jobs += [f"layers {24 * turn + seed}" for seed in range(24)]
    compiled = [
        "hf:olmo-1024-1 8 1024 bf16", "hf:olmo-2048-1 4 2048 pure", "hf:opt-768-1 32 256 tf32", "own:mlp-2048-2 8192 1",
        "hf:electra-512-1 64 128 bf16", "own:encoder-768-1 32 512 fp16", "hf:gpt_neox-512-1 8 512 bf16",
        "torchvision:alexnet 128 224 bf16", "timm:resnet10t 128 224 bf16 nhwc", "timm:resnet10t 64 160",
        "timm:test_efficientnet 256 160 fp16", "timm:test_vit 256 160 bf16",
    ]  # fmt: skip
    return [f"{job} compile" for job in compiled] + jobs


TYPICAL_LAYERS = [f"typical {seed}" for seed in range(100, 208)]
# Bound by the host, so that one GPU shown as four times them fairly. There are too few for a process to run two.
DATA_PARALLEL = [
    *(f"torchvision:resnet50 8 64{wrap}{api}" for wrap in ("", " dp2", " dp4") for api in ("", " v7")),
    *(f"{job} {wrap}" for job in ("timm:deit_tiny_patch16_224 4 224", "own:mlp-128-40 8 1") for wrap in ("dp2", "dp4")),
    "torchvision:vgg11_bn 8 32 dp4", "torchvision:mobilenet_v2 8 64 dp4",
]  # fmt: skip


def host_sweep() -> list[str]:
    """Return the jobs that the host's costs are fitted to. Their batches are so small that the GPU is never behind."""
    draw = random.Random(1)
    names = _CONVOLUTIONAL + _OF_FIXED_SIZE + 2 * _SEQUENTIAL
    jobs = [_drawn(draw, name, 0, 0, 256, draw.choice([2, 4, 8, 12])) for name in names]
    own = ["own:mlp-64-1 8 1", "own:mlp-64-4 8 1 adamw", "own:mlp-128-40 8 1 adamw", "own:cell-64-1 8 50"]
    own += ["own:LSTM-256-2 16 100", "own:GRU-512-2 16 50", "own:LSTM-1024-1 8 50 fp16", "own:GRU-128-1 32 200"]
    compiled = ["hf:opt-256-3 2 32 bf16 compile", "timm:resnet10t 2 64 compile", "own:mlp-64-12 8 1 compile"]
    return [PROBE, *jobs[:17], PROBE, *jobs[17:], *own, *compiled]


# The model's errors on these were looked at while it was being built.
FIRST_CHECK = [
    "torchvision:efficientnet_b0 128 224 item",
    "torchvision:resnext50_32x4d 128 224 fp16 item",
    "torchvision:resnet50 64 224 upload item",
    "torchvision:resnet50 256 224 bf16 nhwc",
    "torchvision:convnext_tiny 64 224 bf16 adamw item",
    "torchvision:swin_t 64 224 adamw item",
    "torchvision:vit_b_16 64 224 bf16 adamw clip item",
    "torchvision:densenet121 32 224 item",
    "torchvision:vgg16 64 224 ieee",
    "torchvision:deeplabv3_resnet50 8 512 item",
    "torchvision:r3d_18 16 112 fp16 item",
    "torchvision:resnet34 128 32 upload item",
    "hf:llama-2048-8 4 2048 pure fused clip item",
    "hf:llama-512-8 8 256 bf16 adamw item",
    "hf:bert-768-12 32 128 adamw clip item",
    "hf:t5-512-6 16 256 tf32 adamw item",
    "hf:gpt2-768-4 16 1024 bf16 fused compile item",
    "own:unet-64-4 16 256 adamw item",
    "own:LSTM-1024-2 128 100 adamw item",
    "own:mlp-4096-8 1024 1 adamw item",
]
# These were predicted only after the model was fixed.
SECOND_CHECK = [
    "torchvision:efficientnet_v2_s 64 288 bf16 item",
    "torchvision:regnet_y_3_2gf 96 224 fp16 item",
    "torchvision:wide_resnet50_2 96 224 item",
    "torchvision:mobilenet_v3_large 256 224 item",
    "torchvision:resnet101 32 224 fp16 upload item",
    "torchvision:vit_l_32 64 224 tf32 adamw item",
    "torchvision:swin_v2_t 48 256 bf16 adamw item",
    "torchvision:fcn_resnet50 8 384 fp16 item",
    "torchvision:mc3_18 8 112 item",
    "torchvision:vgg19_bn 128 32 upload item",
    "timm:convnextv2_nano 128 224 bf16 nhwc adamw",
    "timm:inception_v3 96 299 item",
    "timm:res2net50_26w_4s 64 224 item",
    "hf:qwen3-1024-12 8 1024 bf16 adamw clip item",
    "hf:gemma-1536-6 2 4096 pure adamw item",
    "hf:roberta-1024-12 16 512 fp16 adamw item",
    "hf:gpt2-768-12 8 512 adamw item",
    "hf:llama-1024-3 8 2048 bf16 fused compile item",
    "own:unet-32-5 8 512 bf16 adamw item",
    "own:GRU-768-3 64 150 adamw item",
]
