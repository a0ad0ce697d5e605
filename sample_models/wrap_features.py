"""Wrap only the convolutions of an AlexNet-shaped network.

DataParallel sends every wrapped weight to every GPU, and every gradient back, in every step. The classifier has
nearly all of the weights and little of the arithmetic, so over PCIe it is cheaper to run it on the first GPU.

    dpdoctor profile --gpus 2 --link pcie4 sample_models/wrap_features.py --wrap all        # the cause: large-linear
    dpdoctor profile --gpus 2 --link pcie4 sample_models/wrap_features.py --wrap features   # the cure
"""

import argparse

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CLASSES = 100


class Net(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv2d(3, width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(width, 4 * width, 5, padding=2), nn.ReLU(), nn.MaxPool2d(2),
            nn.Conv2d(4 * width, 4 * width, 3, padding=1), nn.ReLU(), nn.AdaptiveAvgPool2d(6),
        )  # fmt: skip
        self.classifier = nn.Sequential(
            nn.Linear(4 * width * 6 * 6, 64 * width), nn.ReLU(),
            nn.Linear(64 * width, 64 * width), nn.ReLU(),
            nn.Linear(64 * width, CLASSES),
        )  # fmt: skip

    def forward(self, images):
        return self.classifier(self.features(images).flatten(1))


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--wrap", choices=["all", "features", "nothing"], default="all")
    parser.add_argument("--width", type=int, default=64, help="channels of the first convolution")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--steps", type=int, default=5)
    args = parser.parse_args()

    torch.manual_seed(0)
    samples = args.steps * args.batch
    pictures = TensorDataset(torch.randn(samples, 3, 48, 48), torch.randint(CLASSES, (samples,)))
    model = Net(args.width).cuda()
    if args.wrap == "all":
        model = nn.DataParallel(model)
    elif args.wrap == "features":
        model.features = nn.DataParallel(model.features)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

    for images, labels in DataLoader(pictures, batch_size=args.batch, num_workers=2):
        loss = nn.functional.cross_entropy(model(images.cuda()), labels.cuda())
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    return model


if __name__ == "__main__":
    main()
