import argparse
import os

import torch
import torch.nn as nn
from torch.utils.data import DataLoader, TensorDataset, random_split

parser = argparse.ArgumentParser()
parser.add_argument("--gpu", default="0,1")
args = parser.parse_args()
os.environ["CUDA_VISIBLE_DEVICES"] = args.gpu
device = torch.device("cuda:0" if torch.cuda.is_available() else "cpu")

data = TensorDataset(torch.randn(90, 8), torch.randint(4, (90,)))
train_set, val_set = random_split(data, [70, 20])
train_loader = DataLoader(train_set, batch_size=16, shuffle=True)
val_loader = DataLoader(val_set, batch_size=8)
model = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(0.1), nn.Linear(16, 4))
model = nn.DataParallel(model, device_ids=[0, 1]).to(device)
criterion = nn.CrossEntropyLoss(ignore_index=3)
optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
if not os.path.isdir("out"):
    os.mkdir("out")


def validate():
    model.eval()
    with torch.no_grad():
        return sum(criterion(model(x.to(device)), y.to(device)).item() for x, y in val_loader)


best, bad = float("inf"), 0
for epoch in range(2):
    model.train()
    for step, (x, y) in enumerate(train_loader):
        x, y = x.to(device), y.to(device)
        optimizer.zero_grad()
        loss = criterion(model(x + 0.1 * torch.randn_like(x)), y)
        loss.backward()
        optimizer.step()
        if step > 1000:
            break
    val_loss = validate()
    scheduler.step(val_loss)
    with open("out/log.txt", "a") as log:
        print(epoch, val_loss, file=log)
    if val_loss < best:
        best, bad = val_loss, 0
        net = model.module if isinstance(model, nn.DataParallel) else model
        torch.save({"model": net.state_dict(), "optimizer": optimizer.state_dict()}, "out/best.pt")
    else:
        bad += 1
        if bad > 2:
            break
model.module.load_state_dict(torch.load("out/best.pt")["model"])
print("final", validate())
