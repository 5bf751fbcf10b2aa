"""Inspect, validate, convert, compare and reshard training checkpoints. Each command is one function here."""

import lazy_loader

__version__ = "0.1.0"
# The names are in __init__.pyi. Each is imported on first use, since start-up is most of what a small job costs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
