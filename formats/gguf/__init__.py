"""llama.cpp's model files: weights, settings and tokenizer in one file, or in a numbered series."""

from __future__ import annotations

from collections.abc import Sequence

from ckpttool.adapter import Checkpoint, Format, Location, Match, OutputFile, ReadRequest, Rule, WriteRequest

MAGIC, NAMING = b"GGUF", "gguf"
_ROUTERS_AND_POSITIONS = (".gate.weight", ".router.weight", "wpe.weight", "position_embeddings.weight")
UNKNOWN_TOKENIZER = Rule(
    "gguf-tokenizer",
    "note",
    "The tokenizer cannot be rebuilt as files for transformers.",
    "--config with the original model's folder brings them.",
)


class Gguf(Format):
    name = "gguf"
    summary = "llama.cpp's model file, with the tokenizer"
    extensions = (".gguf",)
    state = "never"
    keeps = ("files", "packed")
    quantizations = ("q8_0",)
    weight_dtypes = ("float32", "float16", "bfloat16")

    def stays_float32(self, name: str, shape: Sequence[int]) -> bool:
        return len(shape) < 2 or name.endswith(_ROUTERS_AND_POSITIONS)

    def detect(self, path: Location, request: ReadRequest) -> Match:
        if path.head().startswith(MAGIC):
            return Match.MODEL
        return Match.WEAK if path.glob("*-00001-of-?????.gguf") or len(path.glob("*.gguf")) == 1 else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import read_model

        return read_model(path)

    def prepare(self, checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
        from .writing import in_gguf_names

        return in_gguf_names(checkpoint, request)

    def lay_out(self, checkpoint: Checkpoint, request: WriteRequest) -> list[OutputFile]:
        from .writing import model_file

        return [model_file(checkpoint, request)]

    def rules(self) -> list[Rule]:
        return [UNKNOWN_TOKENIZER]
