"""Virtual GPUs: the script runs as it would on CUDA, on tensors that have no memory behind them."""
