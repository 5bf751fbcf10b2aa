"""Checkpoints and tensors as plain data and pure arithmetic. Nothing here opens a path."""
