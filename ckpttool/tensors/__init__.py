"""Lazy tensors, safe stand-ins for pickled objects, and shard arithmetic. Nothing here opens a file."""
