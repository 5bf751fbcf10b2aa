"""The names that LBANN gives to the weights of common layers. `load_model` only logs a name that it cannot find."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from ckpttool.adapter import Checkpoint, RefusedError, Report, Tensor, UsageError, WriteRequest, shorten, unknown_choice

from ..codecs.links import BATCH_COUNTER, TensorMapping, from_torch_form

_STATISTICS = {"running_mean": "running_mean", "running_var": "running_variance"}
_ROLES = ("weight", "bias", *_STATISTICS)
_LINEAR = {"weight": "linearity_weights", "bias": "bias_weights"}


def with_lbann_names(checkpoint: Checkpoint, request: WriteRequest) -> Checkpoint:
    """Weights from elsewhere, under the names that the user says the LBANN model has."""
    choice, report = request.options.get("lbann_names"), request.report
    if choice not in (None, "default", "keep"):
        raise unknown_choice("--lbann-names", str(choice), ("default", "keep"))
    if choice == "default":
        return _with_default_names(checkpoint, request.options.get("lbann_embedding", ()), report)
    of_torch = [name for name in checkpoint.weights if "." in name and name.rpartition(".")[2] in _ROLES]
    if of_torch and choice is None:
        raise RefusedError(
            f"LBANN's load_model does not look for names like {shorten(of_torch, 2)}, and would train from scratch",
            remedy="Pass --template with a checkpoint of the LBANN model. Or pass --lbann-names default if its layers "
            "are named as these modules are, or --lbann-names keep if its weights have these very names.",
        )
    report.add("assumed", "LBANN's weights have these names, and each 2-D tensor is its height x width matrix")
    report.add("note", "LBANN stores an embedding transposed; a --template takes care of that, and of the names")
    return checkpoint


def _with_default_names(checkpoint: Checkpoint, embeddings: Collection[str], report: Report) -> Checkpoint:
    modules: dict[str, dict[str, Tensor]] = {}
    for name, tensor in checkpoint.with_aliases().items():
        module, _, role = name.rpartition(".")
        if role != BATCH_COUNTER:
            modules.setdefault(module, {})[role] = tensor
    matrices = [name for name, tensors in modules.items() if [t.ndim for t in tensors.values()] == [2]]
    if unknown := [name for name in embeddings if name not in (*matrices, "none")]:
        message = f"--lbann-embedding {unknown[0]} is no module with just a matrix"
        raise UsageError(message, remedy=f"Choose from: {shorten([*matrices, 'none'], 12)}.")
    if matrices and not embeddings:
        raise RefusedError(
            f"{shorten(matrices)} may be embeddings or fully connected layers, which LBANN stores differently",
            remedy="Pass --lbann-embedding MODULE for each embedding, or --lbann-embedding none.",
        )
    links = [link for name, tensors in modules.items() for link in _links(name, tensors, name in embeddings)]
    report.add("assumed", f"LBANN's layers have the modules' names, and weights such as {links[0].framework}")
    return replace(from_torch_form(replace(checkpoint, naming=None), links, report), naming="lbann")


def _links(module: str, tensors: Mapping[str, Tensor], is_embedding: bool) -> list[TensorMapping]:
    weight, bias = tensors.get("weight"), tensors.get("bias")
    if is_embedding and weight is not None:
        return [TensorMapping(f"{module}_weights", f"{module}.weight", weight.shape[::-1], order=(1, 0))]
    endings: Mapping[str, str] = {}
    if "running_mean" in tensors:
        endings = {"weight": "scale", "bias": "bias", **_STATISTICS}
    elif weight is not None and (weight.ndim == 1 or (bias is not None and bias.shape == weight.shape)):
        endings = {"weight": "scale_weights", "bias": "bias_weights"}
    elif weight is not None:
        endings = _LINEAR if weight.ndim == 2 else {"weight": "kernel", "bias": "bias"}
    if unknown := [role for role in tensors if role not in endings or not module]:
        raise RefusedError(
            "LBANN has no default name for it",
            tensor=f"{module}.{unknown[0]}".lstrip("."),
            remedy="Pass --template, or give every name with --rename and pass --lbann-names keep.",
        )
    # Only a fully connected layer's weight is a matrix. Anything else is one column.
    return [
        TensorMapping(
            f"{module}_{endings[role]}", f"{module}.{role}", t.shape if endings is _LINEAR else (t.numel,), t.shape
        )
        for role, t in tensors.items()
    ]
