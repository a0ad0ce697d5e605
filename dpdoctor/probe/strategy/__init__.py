"""Runs an unchanged DataParallel script on one GPU or as a DDP rank, for `compare`.

The script still sees every GPU, so a batch size that it works out from their number stays the same.
"""
