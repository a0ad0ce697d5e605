"""Takes a block and cuBLAS's workspaces, and writes what the allocator held after each op to the file named."""

import json
import sys

import torch

MIB = 2**20
seen = []


def note(*more):
    seen.append([torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated(), *more])


odd = torch.empty(68 * MIB + 4, dtype=torch.uint8, device="cuda")
matrix, bias = torch.empty(64, 64, device="cuda"), torch.empty(64, device="cuda")
note(torch.cuda.get_allocator_backend())
torch.addmm(bias, matrix, matrix)
note()
matrix @ matrix
note()
if hasattr(torch.backends.cuda, "cublas_workspace_size"):
    note(torch.backends.cuda.cublas_workspace_size(), torch.backends.cuda.cublaslt_workspace_size())
    for size in (64 * MIB, 4 * MIB):
        torch.backends.cuda.cublas_workspace_size(size)
        torch.backends.cuda.cublaslt_workspace_size(16 * MIB)
        matrix @ matrix
        note(torch.backends.cuda.cublas_workspace_size(), torch.backends.cuda.cublaslt_workspace_size())
with open(sys.argv[1], "w") as file:
    json.dump(seen, file)
