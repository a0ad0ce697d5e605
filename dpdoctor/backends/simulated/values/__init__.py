"""The numbers inside virtual tensors.

Most are never looked at, so an op only notes how its result could be computed. When a shape, a branch or
the script asks for a value, it is computed on the CPU. Results too costly for that are replaced by
plausible noise, and whatever is computed from noise is marked inexact.
"""
