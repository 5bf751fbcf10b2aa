"""What is known about model families, as data: their tensors, their sizes, and each framework's names for them.

These are the names that adapters may use.
"""

import lazy_loader

# The names are in __init__.pyi. Each is imported on first use, since start-up is most of what a small job costs.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
