"""Joining the shards of all ranks into whole tensors, and recording replicas for comparison."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence

from ckpttool.adapter import Checkpoint, Finding, Mesh, Replicas, Tensor, UnsupportedError, faults, limits, shorten

from ..llmc.transformer import EMBEDDING, HEAD, MASK, MAX_LAYERS, POSITIONS, Model, Shape, in_layer
from .order import Stage
from .rank_files import RankFiles
from .rules import UNKNOWN_TENSOR
from .sharding import shard_shapes, split_of, stages, stored_names

_PROBE_ELEMENTS = 64
_MATRICES = ("attn.c_proj", "mlp.c_fc", "mlp.c_proj")
_SWAPPED = "If rank folders were renamed, put them back; a single rank's model file is only part of the model."


def layer_count(worker: RankFiles) -> int:
    numbers = (re.match(r"transformer\.h\.([0-9]{1,9})\.ln_1\.", name) for name in worker.weights())
    return 1 + max((int(match[1]) for match in numbers if match), default=-1)


def model_of(workers: Sequence[RankFiles], grid: Mesh) -> Model:
    """The model's dimensions, from the first rank's shapes and the layer count of each stage."""
    first, weights = workers[0], workers[0].weights()
    if first.header:
        if grid.size != grid.dp:
            raise faults.LAYOUT_MISMATCH.error("an llm.c model file cannot be a share of TP or PP", file=first.path)
        return first.header.model

    def matrix(name: str) -> Shape:
        if name not in weights or weights[name].ndim != 2 or not weights[name].numel:
            message = "the first rank of a GPT-2 or Llama has this matrix, but this file does not"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=first.path, tensor=name, remedy=_SWAPPED)
        return weights[name].shape

    rows, width = matrix(EMBEDDING)
    is_gpt2 = in_layer(0, "ln_1.bias") in weights or POSITIONS in weights
    fused = matrix(in_layer(0, "attn.c_attn.weight"))[0] * grid.tp
    key_width = width if is_gpt2 else max((fused - width) // 2, 1)
    if width % grid.tp or key_width % grid.tp:
        message = f"tp_size is {grid.tp}, which does not divide a width of {width} and {key_width} key rows"
        raise faults.LAYOUT_MISMATCH.error(message, file=first.path)
    layers = sum(layer_count(worker) for worker in workers[:: grid.size // grid.pp])
    limits.check(layers, MAX_LAYERS, "the number of layers", first.path)
    mlp = matrix(in_layer(0, "mlp.c_fc.weight"))[0] * grid.tp
    positions = matrix(POSITIONS)[0] if is_gpt2 else None
    return Model("gpt2" if is_gpt2 else "llama", layers, width, rows * grid.tp, mlp, key_width, None, positions)


class Merger:
    def __init__(
        self, checkpoint: Checkpoint, workers: Sequence[RankFiles], grid: Mesh, model: Model, vpp: int
    ) -> None:
        self.checkpoint, self.workers, self.grid, self.model = checkpoint, workers, grid, model
        self.stages = stages(model, grid.pp, vpp)
        self.drifts = workers[0].state.degree("sp") > 1
        self._shapes = shard_shapes(model, grid.tp)

    def ranks_of(self, stage: int) -> range:
        count = self.grid.size // self.grid.pp
        return range(stage * count, (stage + 1) * count)

    def local_shapes(self, stage: Stage) -> dict[str, Shape]:
        return {local: self._shapes[name] for local, name in stored_names(stage).items()}

    def merge(self, key: str, name: str, shares: Mapping[int, Tensor]) -> Tensor:
        """Join `shares`, which are in rank order. The first copy for each TP rank is used, and the rest compared."""
        by_tp: dict[int, list[tuple[str, Tensor]]] = {}
        for rank, tensor in shares.items():
            by_tp.setdefault(rank % self.grid.tp, []).append((f"rank {rank}", tensor))
        replicas = self.checkpoint.replicas
        replicas += [Replicas(key, copies) for copies in by_tp.values() if len(copies) > 1]
        firsts = [copies[0] for copies in by_tp.values()]
        if split := split_of(name, self.model):
            return split.join([tensor for _, tensor in firsts])
        if len(firsts) > 1:
            # With sequence parallelism InfiniTrain does not sum the gradients of replicated weights, so they drift.
            replicas.append(Replicas(key, firsts, faults.REPLICAS_DRIFTED if self.drifts else faults.REPLICAS_DIFFER))
        return firsts[0][1]

    def add_weights(self) -> None:
        found: dict[str, Tensor] = {}
        for number, stage in enumerate(self.stages):
            held = {rank: self.workers[rank].weights() for rank in self.ranks_of(number)}
            shapes, first = self.local_shapes(stage), self.ranks_of(number)[0]
            for rank, weights in held.items():
                self._require_stage(self.workers[rank], weights, shapes, held[first])
            names = stored_names(stage)
            for local in held[first]:
                name = names.get(local) or self._unexpected_name(local, stage, self.workers[first])
                found[name] = self.merge(f"model/{name}", name, {rank: held[rank][local] for rank in held})
        self.checkpoint.weights = {name: found[name] for name in self._shapes if name in found} | found
        self.checkpoint.findings += self._duplicates()

    def _require_stage(
        self, worker: RankFiles, weights: Mapping[str, Tensor], shapes: Mapping[str, Shape], first: Mapping[str, Tensor]
    ) -> None:
        optional = (HEAD, MASK) if worker.header else (MASK,)
        needed = dict.fromkeys([*(name for name in shapes if not name.endswith(optional)), *first])
        if absent := [name for name in needed if name not in weights]:
            message = f"it lacks {shorten(absent)}, which its rank must hold"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=worker.path, tensor=absent[0], remedy=_SWAPPED)
        for name, tensor in weights.items():
            if name not in first:
                message = "the other ranks of its stage do not hold it"
                raise faults.SHARDS_DO_NOT_TILE.error(message, file=worker.path, tensor=name, remedy=_SWAPPED)
            expected = first[name].dtype, shapes.get(name, first[name].shape)
            if (tensor.dtype, tensor.shape) != expected:
                message = f"expected {expected[0]} {list(expected[1])}, found {tensor.dtype} {list(tensor.shape)}"
                raise faults.SHARDS_DO_NOT_TILE.error(message, file=worker.path, tensor=name, remedy=_SWAPPED)

    def _unexpected_name(self, local: str, stage: Stage, worker: RankFiles) -> str:
        match = re.fullmatch(r"transformer\.h\.([0-9]{1,9})\.(.+)", local)
        if local in self._shapes or (match and int(match[1]) >= len(stage.layers)):
            message = "it belongs to no layer or end of this pipeline stage"
            raise faults.SHARDS_DO_NOT_TILE.error(message, file=worker.path, tensor=local, remedy=_SWAPPED)
        if self.grid.tp > 1 and (is_lora_matrix(local) or split_of(local, self.model)):
            raise UnsupportedError("how tensor parallelism splits it is not known", file=worker.path, tensor=local)
        name = in_layer(stage.layers[int(match[1])], match[2]) if match else local
        if not is_lora_matrix(name):
            finding = UNKNOWN_TENSOR.finding("it is no part of the model", file=worker.path, tensor=name)
            self.checkpoint.findings.append(finding)
        return name

    def _duplicates(self) -> Iterator[Finding]:
        """Detect a duplicated rank, which no file records, by equal first elements in all of a layer's matrices."""
        grid, seen, state = self.grid, dict[bytes, int](), self.workers[0].state
        for stage in range(grid.pp if grid.pp * grid.tp > 1 else 0):
            if not state.step or state.noted().get("repeated_layers"):
                # Until they are trained, layers may be copies of each other by design.
                seen.clear()
            for rank in self.ranks_of(stage)[: grid.tp]:
                probe = self._probe(rank, "attn.c_attn")
                is_varied = len({probe[start : start + 4] for start in range(0, len(probe), 4)}) > 2
                twin = seen.setdefault(probe, rank)
                if is_varied and twin != rank and all(self._probe(twin, m) == self._probe(rank, m) for m in _MATRICES):
                    message = f"rank {rank} holds the same weights as rank {twin}, where it should hold another share"
                    yield faults.RANK_DUPLICATE.finding(message, file=self.workers[rank].path)

    def _probe(self, rank: int, module: str) -> bytes:
        tensor = self.workers[rank].weights().get(in_layer(0, f"{module}.weight"))
        return tensor.flatten()[:_PROBE_ELEMENTS].tobytes() if tensor else b""


def repeats_a_layer(checkpoint: Checkpoint, model: Model) -> bool:
    """Whether two layers start alike, as after `--layers 0,0`, so that their stages would look like one rank twice."""
    matrices = (checkpoint.weights[in_layer(layer, "attn.c_attn.weight")] for layer in range(model.layers))
    return len({matrix.narrow(0, 0, 1).flatten()[:_PROBE_ELEMENTS].tobytes() for matrix in matrices}) < model.layers


def is_lora_matrix(name: str) -> bool:
    return name.endswith((".lora_A", ".lora_B"))
