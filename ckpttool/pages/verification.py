"""The page of `verify`: the loss curve."""

from __future__ import annotations

from ..operations.verification import Verification
from .elements import chart, document, facts, section, table


def page(result: Verification) -> str:
    runs = {"resumed": result.steps, "against": result.against_steps, "saved and reloaded": result.reloaded_steps}
    runs["native"] = result.native_steps
    about = ("format", "step", "against", "native", "model", "optimizer", "data", "eval_before", "eval_after")
    rows = [[step.step, *(f"{value:.6g}" for value in step[1:])] for step in result.steps]
    headers = ["step", "loss", "gradient norm", "learning rate", "update", "of weights", "samples/s"]
    notes = [f"{entry.kind}: {entry.message}" for entry in result.report]
    norms = {name: [(s.step, s.grad_norm) for s in steps] for name, steps in runs.items()}
    return document(
        result.path,
        [
            section("Loss", chart({name: [(s.step, s.loss) for s in steps] for name, steps in runs.items()}, "step")),
            section("Gradient norm", chart(norms, "step")),
            section("Steps", table(headers, rows), wide=True),
            section(
                "Summary", facts((key.replace("_", " "), getattr(result, key)) for key in about), *notes, wide=True
            ),
        ],
        (result.ok, f"{'ok' if result.ok else 'failed'}: {result.reason}"),
    )
