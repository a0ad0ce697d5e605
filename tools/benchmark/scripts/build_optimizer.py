"""The least that any training script does. Building an optimizer imports torch._dynamo, which rivals torch itself."""

import torch

torch.optim.SGD(torch.nn.Linear(1, 1).parameters(), lr=0.1)
