"""Bounds on what a file may ask of its reader. All are far above real use; docs/security.md explains them."""

from . import faults

METADATA_BYTES = 1 << 30
"""A header, index, manifest or pickle."""
NESTING = 200
"""Levels of containers in a stored structure."""
TREE_NODES = 50_000_000
"""Values in a stored structure, counting a shared one at each use."""
DIMENSIONS = 32
"""Axes of a tensor."""
EXPANSION = 1 << 16
"""How many times larger than its stored bytes a tensor may be, once it exceeds `FREE_EXPANSION_BYTES`."""
FREE_EXPANSION_BYTES = 1 << 30
RANKS = 1 << 20
"""Processes in a layout."""


def check(value: int, limit: int, what: str, file: object = None) -> int:
    """Return `value`, or refuse the file that asks for it."""
    if not 0 <= value <= limit:
        raise faults.OVER_LIMIT.error(f"{what} is {value:,}, outside the limit of {limit:,}", file=file)
    return value


def check_expansion(expanded: int, stored: int, what: str, file: object = None) -> None:
    limit = max(FREE_EXPANSION_BYTES, stored * EXPANSION)
    check(expanded, limit, f"the size of {what} from {stored:,} stored bytes", file)
