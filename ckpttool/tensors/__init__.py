"""Lazy tensors, the inert trees that hold them, and the arithmetic of layouts. Nothing here opens a file."""
