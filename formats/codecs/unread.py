"""Formats that are recognised but not read, each with what to use instead."""

from __future__ import annotations

import re
from fnmatch import fnmatchcase
from typing import NamedTuple

from ckpttool.adapter import Location


class Kind(NamedTuple):
    name: str
    remedy: str
    patterns: str = ""
    """Globs for the name of its file or folder."""
    head: bytes = b""
    """A regular expression for a file's first bytes."""


_SOURCE = "Use the checkpoint that it was exported from."
_SAVE = "and save the arrays with safetensors.numpy.save_file."
_KINDS = (
    Kind("a GGML model of an early llama.cpp", _SOURCE, "*.ggml", rb"lmgg|fmgg|tjgg"),
    Kind(
        "a TensorFlow SavedModel",
        f"Read variables/variables with tf.train.load_checkpoint, {_SAVE}",
        "saved_model.pb saved_model.pbtxt",
    ),
    Kind(
        "a TensorFlow checkpoint",
        f"Read it with tf.train.load_checkpoint, {_SAVE}",
        "*.data-?????-of-????? *ckpt*.index *ckpt*.meta variables.index",
        rb"model_checkpoint_path:",
    ),
    Kind("a TensorFlow Lite model", _SOURCE, "*.tflite", rb"....TFL3"),
    Kind(
        "an ONNX model",
        f"Read graph.initializer with onnx.load and onnx.numpy_helper.to_array, {_SAVE}",
        "*.onnx *.onnx_data *.onnx.data *.ort",
        rb"\x08[\x03-\x10]\x12.(pytorch|tf2onnx|onnx|keras2onnx|skl2onnx)",
    ),
    Kind("one numpy array", "A raw manifest can describe it.", "*.npy", rb"\x93NUMPY"),
    Kind(
        "an .npz archive of NumPy or MLX arrays",
        f"Read it with numpy.load, {_SAVE}",
        "*.npz",
        rb"PK\x03\x04.{26}[^\0]{1,250}?\.npy",
    ),
    Kind("a NeMo archive", "Unpack it with `tar -xf`, and open model_weights.ckpt or model_weights in it.", "*.nemo"),
    Kind(
        "a PaddlePaddle checkpoint",
        f"Read it with paddle.load(path, return_numpy=True), {_SAVE}",
        "*.pdparams *.pdopt *.pdiparams *.pdmodel",
    ),
    Kind("a Core ML model", _SOURCE, "*.mlmodel *.mlpackage *.mlmodelc com.apple.CoreML"),
    Kind("a TensorRT engine", _SOURCE, "*.engine *.plan *.trt", rb"[pf]trt"),
    Kind("an OpenVINO model", _SOURCE, "openvino_model.*", rb"<\?xml[^>]*>\s*<net "),
    Kind("an ExecuTorch program", _SOURCE, "*.pte", rb"....ET[0-9][0-9]"),
    Kind("a MindSpore model", _SOURCE, "*.mindir"),
    Kind("a Caffe model", f"Read net.params with caffe.Net, {_SAVE}", "*.caffemodel *.solverstate"),
    Kind("an MXNet file", f"Read it with mxnet.nd.load, {_SAVE}", "", rb"\x12\x01\0{14}"),
    Kind("an Equinox file", f"Read it with equinox.tree_deserialise_leaves, {_SAVE}", "*.eqx"),
    Kind("a TensorFlow graph", _SOURCE, "*.pb"),
    Kind(
        "a zarr array",
        f"Read it with zarr.open, {_SAVE} If Orbax wrote it, open the folder above.",
        ".zarray zarr.json",
    ),
    Kind("a tar archive", "Unpack it first.", "", rb".{257}ustar"),
    Kind("compressed with gzip", "Unpack it first.", "", rb"\x1f\x8b"),
    Kind("compressed with zstd, xz or bzip2", "Unpack it first.", "", rb"\x28\xb5\x2f\xfd|\xfd7zXZ|BZh[1-9]1AY"),
    Kind("a zip archive", "Unpack it first.", "", rb"PK"),
)
"""The first that fits wins, so an archive comes after the formats that are stored in one."""


def identify(path: Location) -> tuple[str, str] | None:
    """What a file is, or what a folder holds, and what to do about it."""
    names = path.names()
    for kind in _KINDS:
        patterns = kind.patterns.split()
        is_named = any(fnmatchcase(path.name, glob) for glob in patterns)
        if is_named or (kind.head and re.match(kind.head, path.head(), re.DOTALL)):
            return f"it is {kind.name}", kind.remedy
        if found := next((name for glob in patterns for name in names if fnmatchcase(name, glob)), None):
            return f"it holds {kind.name} ({found}), which cannot be read", kind.remedy
    return None
