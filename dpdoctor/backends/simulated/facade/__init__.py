"""Implements the `torch.cuda` API on the virtual GPUs, which are torch's PrivateUse1 backend underneath."""
