"""torchtitan's `step-N` folders: DCP with the weights at the top, beside a flat optimizer and the trainer's state."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import Any

from ckpttool.adapter import Change, Checkpoint, Location, Match, Option, ReadRequest, Rule, Save, WriteRequest

from ..dcp import METADATA, Dcp

RELEASES = ("0.2.2", "0.3.0", "0.4.0")
_FIRST_KEY = re.compile(
    rb"(?s)state_dict_metadata.{1,12}?(optimizer\.|dataloader\.|lr_scheduler\.|train_state\.|(?<!\.)(tok_))"
)


def is_own_tree(tree: Mapping[str, Any]) -> bool:
    """Whether torchtitan saved this state dict, with its state or as the model alone."""
    return "train_state" in tree or "tok_embeddings.weight" in tree


class Torchtitan(Dcp):
    name = "torchtitan"
    summary = "torchtitan's step-N folders, in the names of each release"
    loads = None  # type: ignore[assignment]
    is_container = False
    native_keys = ("torch",)
    options: Sequence[Option] = (  # type: ignore[assignment]
        *Dcp.options,
        Option(
            "torchtitan",
            f"The release to write for: {', '.join(RELEASES)}. Default: the source's, or the last.",
            "RELEASE",
        ),
    )

    def detect(self, path: Location, request: ReadRequest) -> Match:
        first = _FIRST_KEY.search((path / METADATA).head()) if METADATA in path.names() else None
        # A run's last save has the weights alone. An index may be large, so it is searched only after a likely start.
        is_ours = first and (first[2] or b"train_state.ntokens_seen" in (path / METADATA).read_bytes())
        return Match.TRAINER if is_ours else Match.NO

    def read(self, path: Location, request: ReadRequest) -> Checkpoint:
        from .reading import with_trainer_state

        return with_trainer_state(super().read(path, request), request)

    def set_value(self, checkpoint: Checkpoint, change: Change) -> Checkpoint | None:
        if change.is_output and change.key == "learning_rate":
            stored = change.before.native.get("torch", {}).get("tree", {})
            has_peak = is_own_tree(stored) and "base_lrs" in stored.get("lr_scheduler", ["base_lrs"])
            if change.options.get("torchtitan", RELEASES[0] if has_peak else None) != RELEASES[0]:
                why = f"after release {RELEASES[0]}, torchtitan's scheduler takes the peak from the run's config"
                raise change.refusal(why, "Change the optimizer's lr there.")
        return super().set_value(checkpoint, change)

    def prepare(self, checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
        from .writing import for_torchtitan

        return for_torchtitan(checkpoint, request)

    def saves(self, folder: Location) -> list[Save]:
        """`dcp` lists them, even those that have no index to be recognised by."""
        return []

    def rules(self) -> list[Rule]:
        return []
