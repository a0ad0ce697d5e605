"""A model with no training loop and no data. dpdoctor supplies both.

dpdoctor profile --model sample_models/net.py:build --input 32x3x224x224
"""

from torch import nn


def build():
    layers, channels = [], 3
    for width in (64, 128, 256, 512):
        layers += [nn.Conv2d(channels, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU(), nn.MaxPool2d(2)]
        channels = width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(channels, 1000))
