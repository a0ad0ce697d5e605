"""Two crops of each sample, a loss that compares them all, and a head outside the wrapper."""

import torch
import torch.nn.functional as F
from torch import nn

data = torch.utils.data.TensorDataset(torch.randn(48, 6), torch.randn(48, 6))
encoder, head = nn.DataParallel(nn.Linear(6, 8)).cuda(), nn.Linear(8, 4).cuda()
optimizer = torch.optim.SGD([*encoder.parameters(), *head.parameters()], 0.1)
loader = torch.utils.data.DataLoader(data, 8, shuffle=True)
for _ in range(2):
    for first, second in loader:
        a, b = head(encoder(torch.cat([first, second])).tanh()).chunk(2)
        loss = -F.log_softmax(a @ b.T, 1).diagonal().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
