"""What cuDNN takes from the caching allocator, modelled without torch or a GPU."""
