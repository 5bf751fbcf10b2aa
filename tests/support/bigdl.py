"""BigDL's sample files."""

import struct
import zlib

from . import FIXTURES

SAMPLES = FIXTURES / "bigdl"
SGD, ADAM = SAMPLES / "local_mlp_sgd_v013", SAMPLES / "local_mlp_adam_history_v24"
DISTRI, GRAPH = SAMPLES / "distri_two_optims_overwrite_v24", SAMPLES / "proto_graph_weightfile_v24"


def sidecar(data):
    chunks = (data[start : start + 512] for start in range(0, len(data), 512))
    return b"crc\0" + struct.pack(">i", 512) + b"".join(struct.pack(">I", zlib.crc32(chunk)) for chunk in chunks)
