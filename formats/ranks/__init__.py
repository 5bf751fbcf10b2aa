"""A folder per rank, with a manifest from which the whole is rebuilt; or, with --rules, bare per-rank files."""

from __future__ import annotations

from math import lcm

from ckpttool.adapter import (
    Changes,
    Checkpoint,
    Format,
    Layout,
    Location,
    Match,
    MendRequest,
    NativeLoader,
    OutputFile,
    ReadRequest,
    UnsupportedError,
    WriteRequest,
)
from ckpttool.architectures import MODEL_FILES

from ..codecs.model_folder import WEIGHT_FILES
from ..codecs.rank_files import RULES, STAGE_LAYERS

MANIFEST = "ranks.json"
SHARED_STATE = "state.safetensors"
KEPT_RULES = "ranks"
"""The key in `Checkpoint.native` of the rules that the user gave."""


def rank_folder(rank: int) -> str:
    return f"rank_{rank:06d}"


class Ranks(Format):
    name = "ranks"
    summary = "a safetensors or torch file per rank, plus a manifest; with --rules, bare per-rank files"
    keeps = ("optimizer", "scheduler", "rng", "extras", "files", "native")
    axes = ("dp", "tp", "pp", "vpp", "ep")
    is_container = True
    shards_any_model = True
    options = (RULES, STAGE_LAYERS, WEIGHT_FILES)
    member_patterns = (MANIFEST, SHARED_STATE, "rank_[0-9]*", *MODEL_FILES)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        folders = path.glob("rank_[0-9]*")
        if MANIFEST in path.names() or (folders and {"model.safetensors", "model.pt"} & set(folders[0].names())):
            return Match.ENGINE
        has_bare_files = path.glob("consolidated.[0-9]*") or (request.options.get("rules") and path.names())
        return Match.CONTAINER if has_bare_files else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        if MANIFEST in path.names() or (path.glob("rank_[0-9]*") and not request.options.get("rules")):
            from .reading import read_ranks

            return read_ranks(path, request.weights_only)
        from .bare import read_bare

        return read_bare(path, request)

    def native_loader(self, checkpoint: Checkpoint, path: Location) -> NativeLoader:
        if MANIFEST not in path.names():
            raise UnsupportedError(f"--native needs rank folders with their {MANIFEST}", file=path)
        manifest = (path / MANIFEST).read_json()
        settings = {key: manifest[key] for key in ("placements", "rank_files")}
        settings["step"] = next((optimizer.step for optimizer in checkpoint.optimizers), None)
        layout = Layout(**{axis: int(manifest["layout"].get(axis, 1)) for axis in ("dp", "tp", "pp", "ep")})
        return NativeLoader(f"{__name__}.native", "the parallel model", layout, ("safetensors",), settings)

    def written_layout(self, asked: Layout) -> Layout:
        """As in transformers, the experts are dealt over the ranks that tensor and data parallelism give a stage."""
        mesh = asked.mesh()
        least = lcm(mesh.tp, mesh.ep) // mesh.tp
        return asked._replace(dp=least) if mesh.dp == 1 < least else asked

    def mend(self, path: Location, request: MendRequest) -> Changes:
        from .mending import mend

        return mend(path, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import rank_files

        return rank_files(checkpoint, request, self.written_layout(request.layout).mesh())
