import os
import random

import torch
from torch import nn
from torch.utils.data import DataLoader, get_worker_info


class Words:
    is_seeded = False

    def __len__(self):
        return 30

    def __getitem__(self, index):
        if not self.is_seeded and (worker := get_worker_info()):
            torch.manual_seed(worker.id)
            self.is_seeded = True
        return {"words": torch.randint(9, (6,)), "masked": torch.randint(3, (6,)), "next": random.randrange(3)}


class Net(nn.Module):
    def __init__(self, body):
        super().__init__()
        self.body, self.next, self.masked = body, nn.Linear(8, 3), nn.Linear(8, 3)

    def forward(self, words):
        hidden = self.body(words)
        return self.next(hidden[:, 0]), self.masked(hidden)


class Trainer:
    def __init__(self):
        self.body = nn.Embedding(9, 8)
        self.model = nn.DataParallel(Net(self.body).cuda())
        self.optimizer = torch.optim.SGD(self.model.parameters(), 0.1)
        self.criterion = nn.CrossEntropyLoss(ignore_index=0)

    def run(self, loader, train=True):
        for i, batch in enumerate(loader):
            batch = {key: value.cuda() for key, value in batch.items()}
            follows, words = self.model.forward(batch["words"])
            next_loss = self.criterion(follows, batch["next"])
            word_loss = self.criterion(words.transpose(1, 2), batch["masked"])
            loss = next_loss + word_loss
            if train:
                self.optimizer.zero_grad()
                loss.backward()
                self.optimizer.step()
            print(i, follows.argmax(1).eq(batch["next"]).sum().item())

    def save(self):
        torch.save(self.body.cpu(), "out/body.pt")
        self.body.cuda()


def make_folder(path):
    try:
        os.makedirs(path)
    except OSError:
        if not os.path.isdir(path):
            raise


if not os.path.isdir("out"):
    make_folder("out")
trainer, training, testing = Trainer(), DataLoader(Words(), 10, num_workers=1), DataLoader(Words(), 10)
for _ in range(2):
    trainer.run(training)
    trainer.save()
    trainer.run(testing, train=False)
