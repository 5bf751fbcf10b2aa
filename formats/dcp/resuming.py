"""What a script must know to resume a distributed checkpoint: its mesh, and where its state dict has each part."""

from __future__ import annotations

from ckpttool.adapter import Checkpoint, Layout, Location, NativeLoader, Ref, UnsupportedError, walk
from ckpttool.architectures import place, rules_for

from ..torch.training import NATIVE
from . import DATA_FILE, is_dcp_folder
from .reading import STYLE


def loader_for(checkpoint: Checkpoint, path: Location) -> NativeLoader:
    native, layout = checkpoint.native[NATIVE], checkpoint.layout
    if not is_dcp_folder(path):
        remedy = "`ckpttool reshard SRC DST` writes a folder that dcp.load reads."
        raise UnsupportedError("dcp.load does not read one torch file for each rank", file=path, remedy=remedy)
    if len(native["models"]) != 1 or checkpoint.wrapper_prefix:
        raise UnsupportedError("--native loads one model, whose names have no wrapper's prefix", file=path)
    if not layout.dp:
        # The mesh is not recorded, and any mesh can load the files.
        layout = Layout(dp=len({match[1] for match, _ in path.matches(DATA_FILE)}) or 1)
    stages = Layout(pp=layout.pp)
    placements = place(checkpoint, rules_for(checkpoint, None), stages) if (layout.pp or 1) > 1 else {}
    places = (place for place, node in walk(native["tree"]) if isinstance(node, Ref) and node.kind == "optimizer")
    settings = {
        "model": native["models"][0][0],
        "optimizer": next(places, None),
        "flat": native[STYLE]["flat"],
        "by_name": any(style["by_name"] for style in native["optimizers"]),
        "stages": {name: placement.stage for name, placement in placements.items()},
    }
    return NativeLoader(f"{__package__}.native", "dcp.load under FSDP2", layout, (), settings)
