"""The seeded damage, on what only some flags and commands read."""

import json
import zipfile

import h5py
import numpy as np
import pytest
from fuzz import targets
from fuzz.mutations import each_damage
from support import FIXTURES, writable_copy
from support.synthetic import written
from support.tokenizers import save_tokenizer

import ckpttool
from ckpttool.architectures import catalogue

ROUNDS = 25
WRITING = {"allow_loss": True, "force": True, "sync": False, "jobs": 1}
QUANTIZED = sorted(path.parent for path in FIXTURES.glob("quantized/*/config.json"))
OTHERS = ["gguf/split", "parts/pipeline", "parts/sentence", "parts/wan", "orbax/with_nnx", "seal/model", "own-v2/ranks"]


def damaged(pristine, tmp_path):
    path = writable_copy(pristine, tmp_path / f"copy{pristine.suffix}")
    return (path for _ in each_damage(path, pristine, pristine.name, ROUNDS))


def converted(source, destination, **arguments):
    with targets.intended_errors():
        return ckpttool.convert(source, destination, **WRITING, **arguments)


@pytest.mark.parametrize("name", OTHERS)
def test_further_samples(name, tmp_path):
    assert ckpttool.validate(FIXTURES / name).ok
    for path in damaged(FIXTURES / name, tmp_path):
        targets.exercise(path, {}, tmp_path)


@pytest.mark.parametrize("sample", [*QUANTIZED, FIXTURES / "gguf/llama.gguf"], ids=lambda path: path.name)
def test_quantized_weights(sample, tmp_path):
    for path in damaged(sample, tmp_path):
        converted(path, tmp_path / "plain", dequantize=True)
        with targets.intended_errors():
            ckpttool.inspect(path, stats=True, jobs=1)
            ckpttool.validate(path, jobs=1)


def test_an_adapter_and_its_settings(tmp_path):
    base = written(tmp_path / "base", width=32, layers=4)
    ckpttool.convert(FIXTURES / "hf-trainer/llama-lora", tmp_path / "adapter", to="hf")
    settings = json.loads((file := tmp_path / "adapter/adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"rank_pattern": {"q_proj": settings["r"]}, "alpha_pattern": {"v_proj": 3}}))
    assert converted(tmp_path / "adapter", tmp_path / "merged", merge_lora=True, base=base)
    for path in damaged(tmp_path / "adapter", tmp_path):
        converted(path, tmp_path / "merged", merge_lora=True, base=base)
        targets.exercise(path, {}, tmp_path)


@pytest.mark.parametrize("kind", ["qwen2", "pieces"])
def test_a_config_and_tokenizer_for_gguf(kind, tmp_path):
    ckpttool.convert(FIXTURES / "gguf/llama.gguf", tmp_path / "model", to="hf", dequantize=True, resize_vocab=320)
    save_tokenizer(tmp_path / "model", kind)
    assert converted(tmp_path / "model", tmp_path / "out.gguf", quantize="q8_0")
    for path in damaged(tmp_path / "model", tmp_path):
        converted(path, tmp_path / "out.gguf", quantize="q8_0")
        targets.exercise(path, {}, tmp_path)


def deflated_torch(path):
    with (
        zipfile.ZipFile(FIXTURES / "torch/ddp.pth.tar") as old,
        zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))


def compressed_hdf5(path):
    with h5py.File(path, "w") as file:
        for name, filters in {"a": {"compression": "gzip", "shuffle": True}, "b": {"compression": "lzf"}}.items():
            file.create_dataset(name, data=np.arange(900, dtype="f4").reshape(30, 30), chunks=(16, 16), **filters)


@pytest.mark.parametrize("make", [deflated_torch, compressed_hdf5])
def test_compressed_files(make, tmp_path):
    make(tmp_path / make.__name__)
    for path in damaged(tmp_path / make.__name__, tmp_path):
        targets.exercise(path, {}, tmp_path)


def test_the_users_catalogue(tmp_path, monkeypatch, request):
    request.addfinalizer(catalogue.forget)
    names = [f"layers.{n}.{module}.{part}" for n in (0, 1) for module in "za" for part in ("weight", "bias")]
    weights = {name: np.ones((8, 8) if name.endswith("weight") else 8, "f4") for name in names}
    config = {"model_type": "odd", "architectures": ["OddModel"], "hidden_size": 8, "num_hidden_layers": 2}
    ckpttool.convert(weights, tmp_path / "odd", config=config, **WRITING)
    for path in damaged(FIXTURES / "catalogue-v1/catalogue.zip", tmp_path):
        monkeypatch.setenv("CKPTTOOL_CATALOGUE", str(path))
        catalogue.forget()
        targets.exercise(tmp_path / "odd", {}, tmp_path)


def test_a_rank_of_zero(tmp_path):
    adapter = writable_copy(FIXTURES / "hf-trainer/llama-lora/checkpoint-5", tmp_path / "adapter")
    settings = json.loads((file := adapter / "adapter_config.json").read_text())
    file.write_text(json.dumps(settings | {"r": 0}))
    with pytest.raises(ckpttool.DamagedError, match="config is not valid"):
        ckpttool.convert(adapter, tmp_path / "merged", merge_lora=True)
