"""Reading, changing and writing small `torch.save` files without importing torch."""

from pathlib import Path

from ckpttool.adapter import Layout, Report, Tensor, WriteRequest, load_into_memory, locate, map_tree, stream
from ckpttool.formats.torch.container import load_file, save


def load_tree(path):
    return map_tree(
        load_file(locate(path)).tree, lambda node: load_into_memory(node) if isinstance(node, Tensor) else node
    )


def save_tree(tree, path):
    request = WriteRequest(Path(path).name, Layout(), True, Report(), {})
    Path(path).write_bytes(b"".join(stream(save(tree, request))))
    return path


def edit_tree(path, change):
    """`change` alters the tree in place."""
    tree = load_tree(path)
    change(tree)
    save_tree(tree, path)
