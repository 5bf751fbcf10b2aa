"""Looking into a torch file and altering it, without torch."""

from ckpttool.adapter import Layout, Report, WriteRequest, locate, stream
from ckpttool.formats.torch.container import load_file, save


def tree_of(path):
    return load_file(locate(path)).tree


def edit(path, change):
    """Rewrite a torch file after `change` has altered its tree in place."""
    tree = tree_of(path)
    change(tree)
    path.write_bytes(b"".join(stream(save(tree, WriteRequest("", Layout(), True, Report(), {})))))
