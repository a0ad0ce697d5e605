import torch
from torch import nn
from torch.utils.data import DataLoader


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body, self.head, self.spare = nn.Linear(8, 8), nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, x):
        return self.head(self.body(x).tanh())


def train_model(model, loaders, sizes, optimizer):
    best = 0
    for epoch in range(2):
        for phase in ["train", "val"]:
            model.train(phase == "train")
            running, correct = 0.0, 0
            bar = enumerate(loaders[phase])
            for _, batch in bar:
                inputs, labels = batch["x"].to(0), batch["y"].cuda(0)
                optimizer.zero_grad()
                with torch.set_grad_enabled(phase == "train"):
                    outputs = model(inputs)
                    loss = nn.functional.cross_entropy(outputs, labels)
                    if phase == "train":
                        loss.backward()
                        optimizer.step()
                running += loss.item() * inputs.size(0)
                correct += torch.sum(outputs.argmax(1) == labels)
            acc = correct.double() / sizes[phase]
            print(phase, epoch, running / sizes[phase], acc)
            if phase == "val" and acc > best:
                best = acc
                torch.save(model, "whole.pt")


def main():
    sets = {k: [{"x": torch.randn(8), "y": i % 3} for i in range(n)] for k, n in (("train", 70), ("val", 40))}
    loaders = {k: DataLoader(v, 12, shuffle=True) for k, v in sets.items()}
    model = nn.DataParallel(Net()).cuda()
    train_model(model, loaders, {k: len(v) for k, v in sets.items()}, torch.optim.SGD(model.parameters(), 0.1))


if __name__ == "__main__":
    main()
