import hashlib
import json
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import FIXTURES, ROOT, codes, contents, run, writable_copy
from support.bigdl import ADAM, DISTRI, GRAPH, SAMPLES, SGD, sidecar

import ckpttool
from ckpttool.adapter import (
    Checkpoint,
    Optimizer,
    RefusedError,
    Report,
    cast,
    dtypes,
    zeros,
)
from ckpttool.formats.codecs.links import TensorMapping, from_torch_form

RECORDED = json.loads((SAMPLES / "recorded.json").read_text())
SEQUENTIAL = ["convolutions", "lstm"]
MADE = [*SEQUENTIAL, "channels_last", "temporal", "compound"]


def exported(source, tmp_path):
    tmp_path.mkdir(exist_ok=True)
    ckpttool.convert(source, tmp_path / "torch.safetensors", names="torch", with_state=True, force=True)
    return ckpttool.open(tmp_path / "torch.safetensors")


def torch_model(checkpoint):
    import torch

    class Model(torch.nn.Module):
        def forward(self, x):
            for layer in checkpoint.config["layers"]:
                x = x.select(**layer["args"]) if layer["type"] == "Select" else self.get_submodule(layer["name"])(x)
                x = x[0] if layer["type"] == "LSTM" else x
            return x

    model = Model()
    for layer in checkpoint.config["layers"]:
        *path, name = layer["name"].split(".")
        parent = model
        for part in path:
            if not hasattr(parent, part):
                parent.add_module(part, torch.nn.Module())
            parent = getattr(parent, part)
        if layer["type"] != "Select":
            parent.add_module(name, getattr(torch.nn, layer["type"])(**layer["args"]))
    model.load_state_dict({name: tensor.torch() for name, tensor in checkpoint.weights.items()})
    return model


def oracle_input(shape):
    import torch

    sizes = [4, *map(int, shape.lstrip("t").split("x"))]
    index = torch.arange(int(np.prod(sizes))).reshape(sizes)
    return index * 7 % 11 if shape.startswith("t") else torch.sin(index.double() * 0.7).float()


@pytest.mark.parametrize("sample", [SGD, ADAM, DISTRI, GRAPH], ids=lambda path: path.name)
def test_tensors_are_those_that_bigdl_reports(sample):
    tensors, truth = ckpttool.open(sample).tensors(), load_file(f"{sample}.truth.safetensors")
    assert tensors.keys() == truth.keys()
    for key, expected in truth.items():
        np.testing.assert_array_equal(tensors[key].numpy(), expected, strict=True)


@pytest.mark.parametrize("case", MADE)
def test_both_encodings_of_a_model_agree(case, tmp_path):
    snapshot, saved = (exported(SAMPLES / case / name, tmp_path / name[-1]) for name in ("model.3", "model.bigdl"))
    assert contents(saved) == {key: value for key, value in contents(snapshot).items() if key.startswith("model/")}
    assert snapshot.config.get("layers") == saved.config.get("layers")
    assert snapshot.optimizers[0].state.keys() == set(snapshot.optimizers[0].groups[0].params)
    assert not codes(SAMPLES / case, "error")


def test_counters_settings_and_missing_history():
    checkpoint = ckpttool.open(DISTRI)
    assert (checkpoint.trainer.step, checkpoint.trainer.epoch) == (3, 1)
    assert checkpoint.trainer.loss == pytest.approx(1.3515183)
    assert [(optimizer.kind, optimizer.state) for optimizer in checkpoint.optimizers] == [("sgd", {}), ("adam", {})]
    assert "bigdl-no-history" in codes(DISTRI, "note")
    assert "not saved" in run("inspect", DISTRI).out


@pytest.mark.oracle
def test_pytorch_continues_with_bigdls_losses(tmp_path):
    import torch

    def losses(sample, model, optimizer, before_step=lambda index: None):
        batch = load_file(f"{sample}.batch.safetensors")
        inputs, labels = torch.tensor(batch["input"]), torch.tensor(batch["target"]).long().flatten() - 1
        for index in range(5):
            optimizer.zero_grad()
            (loss := torch.nn.functional.nll_loss(model(inputs), labels)).backward()
            before_step(index)
            optimizer.step()
            yield loss.item()

    model = torch_model(exported(SGD, tmp_path))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9, dampening=0.9)
    expected = RECORDED[SGD.name]["losses_after_bigdl_resume"]
    assert list(losses(SGD, model, optimizer)) == pytest.approx(expected, abs=1e-6)

    model = torch_model(exported(ADAM, tmp_path))
    ckpttool.convert(ADAM, tmp_path / "run.pt", names="torch", with_state=True)
    state = torch.load(tmp_path / "run.pt")
    model.load_state_dict(state["model"])
    optimizer = torch.optim.Adam(model.parameters())
    optimizer.load_state_dict(state["optimizer"])

    def bigdls_eps(index):
        optimizer.param_groups[0]["eps"] = 1e-8 / (1 - 0.999 ** (6 + index)) ** 0.5

    expected = RECORDED[ADAM.name]["losses_uninterrupted"]
    assert list(losses(ADAM, model, optimizer, bigdls_eps)) == pytest.approx(expected, abs=1e-6)


@pytest.mark.oracle
@pytest.mark.parametrize("case", MADE[:4])
def test_pytorch_computes_bigdls_outputs(case, tmp_path):
    from torch.nn import functional

    checkpoint, x = exported(SAMPLES / case / "model.3", tmp_path), oracle_input(RECORDED[case]["input"])
    if case in SEQUENTIAL:
        output = torch_model(checkpoint).eval()(x).detach()
    else:
        assert "layers_unknown" in checkpoint.config
        kernel, bias, *head = (tensor.torch() for tensor in checkpoint.weights.values())
        convolve = functional.conv1d if case == "temporal" else functional.conv2d
        output = functional.linear(
            convolve(x.movedim(-1, 1), kernel, bias).movedim(1, -1).flatten(1), *head
        ).log_softmax(1)
    np.testing.assert_allclose(output.flatten(), RECORDED[case]["output"], atol=2e-6)


@pytest.mark.parametrize(
    "sample", [SGD, ADAM, DISTRI, GRAPH, *(SAMPLES / case for case in MADE)], ids=lambda it: it.name
)
@pytest.mark.parametrize("names", [None, "torch"])
def test_the_flat_form_goes_back_with_fresh_checksums(sample, names, tmp_path):
    ckpttool.convert(sample, tmp_path / "flat.safetensors", with_state=True, names=names)
    ckpttool.convert(tmp_path / "flat.safetensors", tmp_path / "back", to="bigdl", check=True)
    old, new = ckpttool.open(sample), ckpttool.open(tmp_path / "back")
    assert contents(new) == contents(old)
    assert new.trainer.known() == old.trainer.known()
    assert [optimizer.groups for optimizer in new.optimizers] == [optimizer.groups for optimizer in old.optimizers]
    for file in (tmp_path / "back").glob("[!.]*"):
        assert file.with_name(f".{file.name}.crc").read_bytes() == sidecar(file.read_bytes())
        if sample == GRAPH:
            assert file.read_bytes() == (GRAPH / file.name).read_bytes()


def changed(source, tmp_path, name="new.safetensors"):
    ckpttool.convert(source, tmp_path / name, names="torch")
    random = np.random.default_rng(0)
    weights = {key: value + random.random(value.shape, "f4") / 4 for key, value in load_file(tmp_path / name).items()}
    save_file(weights, tmp_path / name)
    return weights


def test_new_weights_in_a_protobuf_template_get_a_fresh_md5(tmp_path):
    weights = changed(GRAPH, tmp_path)
    ckpttool.convert(tmp_path / "new.safetensors", tmp_path / "net.bigdl", template=GRAPH, check=True)
    np.testing.assert_array_equal(
        ckpttool.open(tmp_path / "net.bigdl")["bn.runningVar"].numpy(), weights["bn.running_var"]
    )
    data = (tmp_path / "net.bin").read_bytes()
    assert data[-16:] == hashlib.md5(data[:-20]).digest()


def test_a_new_step_gets_its_own_counters_and_no_stale_history(tmp_path):
    import torch

    weights = {name: torch.tensor(value) for name, value in changed(ADAM, tmp_path).items()}
    torch.save({"model": weights, "step": 41, "epoch": 2}, tmp_path / "run.pt")
    ckpttool.convert(tmp_path / "run.pt", tmp_path / "out", to="bigdl", template=ADAM)
    assert {file.name for file in (tmp_path / "out").glob("[!.]*")} == {"model.42", "state.42", "optimMethod-mlp.42"}
    result = ckpttool.open(tmp_path / "out")
    assert (result.trainer.step, result.optimizers[0].step, result.optimizers[0].state) == (41, 41, {})


def test_what_cannot_be_written_is_refused(tmp_path):
    changed(ADAM, tmp_path)
    with pytest.raises(RefusedError, match="--template"):
        ckpttool.convert(tmp_path / "new.safetensors", tmp_path / "out", to="bigdl")
    with pytest.raises(RefusedError, match="but the template needs"):
        ckpttool.convert(tmp_path / "new.safetensors", tmp_path / "out", to="bigdl", template=SGD)
    stock = writable_copy(ADAM, tmp_path / "stock")
    (stock / "optimMethod-mlp.6").unlink()
    with pytest.raises(RefusedError, match="without optimizer history"):
        ckpttool.convert(ADAM, tmp_path / "out", to="bigdl", template=stock)


def real_bigdl(jobs, tmp_path):
    """Compile and run the oracle for whichever generation of BigDL is installed."""
    home, tools = Path(os.environ["CKPTTOOL_BIGDL"]), Path(os.environ["JAVA_HOME"]) / "bin"
    source = (ROOT / "tests/oracles/BigDlOracle.java").read_text()
    if not (home / "bigdl/share/dllib").exists():
        source = source.replace("dllib.utils.python", "python").replace("bigdl.dllib", "bigdl")
    (tmp_path / "BigDlOracle.java").write_text(source)
    jars = ("pyspark/jars", "bigdl/share/dllib/lib", "bigdl/share/core/lib", "bigdl/share/lib")
    path = ["-cp", os.pathsep.join([str(tmp_path), *(f"{home / folder}/*" for folder in jars)])]
    local = ["-Dbigdl.localMode=true", "-Dbigdl.coreNumber=1"]
    for command in (
        ["javac", "-proc:none", *path, "BigDlOracle.java"],
        ["java", *local, *path, "BigDlOracle", "load", *jobs],
    ):
        done = subprocess.run(
            [tools / command[0], *command[1:]], cwd=tmp_path, capture_output=True, text=True, check=False
        )
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-3000:]
    return [json.loads(line[7:]) for line in done.stdout.splitlines() if line.startswith("RESULT")]


@pytest.mark.oracle
@pytest.mark.skipif(
    not os.environ.get("CKPTTOOL_BIGDL"), reason="set CKPTTOOL_BIGDL and JAVA_HOME; see the format's page"
)
def test_real_bigdl_loads_and_trains_what_is_written(tmp_path):
    import torch

    templates = [(SGD, None)]
    if (Path(os.environ["CKPTTOOL_BIGDL"]) / "bigdl/share/dllib").exists():
        templates = [(ADAM, None), (DISTRI, None), (GRAPH, "7")]
        templates += [
            (SAMPLES / it / name, RECORDED[it]["input"]) for it in SEQUENTIAL for name in ("model.3", "model.bigdl")
        ]
    jobs, expected = [], []
    for number, (template, given_shape) in enumerate(templates):
        work = tmp_path / str(number)
        work.mkdir()
        weights = {name: torch.tensor(value) for name, value in changed(template, work).items()}
        torch.save({"model": weights, "step": 41}, work / "run.pt")
        ckpttool.convert(work / "run.pt", work / "out", to="bigdl", template=template)
        shape = given_shape or str(next(value for value in weights.values() if value.ndim == 2).shape[1])
        patterns = ("model.[0-9]*", "model.bigdl"), ("model.bin",), ("state.*",), ("optimMethod-*",)
        found = [next((str(f) for pattern in group for f in (work / "out").glob(pattern)), "-") for group in patterns]
        jobs.append(",".join([shape, *found]))
        expected.append((template, exported(template, work), weights, shape, 1 if found[2] == "-" else 42))
    for result, (template, checkpoint, weights, shape, neval) in zip(real_bigdl(jobs, tmp_path), expected, strict=True):
        assert result["neval"] == neval
        assert result["trained"] != result["output"]
        x = oracle_input(shape)
        if "layers" not in checkpoint.config:
            continue
        model = torch_model(checkpoint)
        model.load_state_dict(weights)
        np.testing.assert_allclose(model.eval()(x).detach().flatten(), result["output"], atol=1e-5)
        # From protobuf, its own untouched files included, BigDL trains these models slightly apart from PyTorch.
        if result["trained"] is None or template.suffix == ".bigdl":
            continue
        optimizer = torch.optim.SGD([it for name, it in model.named_parameters() if "bias_hh" not in name], lr=0.1)
        for _ in range(2):
            optimizer.zero_grad()
            torch.nn.functional.nll_loss(model.train()(x), torch.tensor([0, 1, 2, 0])).backward()
            optimizer.step()
        np.testing.assert_allclose(model.eval()(x).detach().flatten(), result["trained"], atol=1e-4)


@pytest.mark.parametrize("template", [FIXTURES / "keras/sgd.keras", FIXTURES / "keras", "absent"])
def test_a_template_of_another_kind_is_a_usage_error(template, tmp_path):
    with pytest.raises(ckpttool.UsageError, match="--template must be a BigDL"):
        ckpttool.convert(SGD, tmp_path / "out", to="bigdl", template=tmp_path / template)


@pytest.mark.parametrize("name", ["model.7.pt", "model.bin", "state.json", "other.bigdl"])
def test_force_spares_what_is_only_named_like_a_member(name, tmp_path):
    folder = writable_copy(GRAPH if name.endswith(".bigdl") else SGD, tmp_path / "out")
    (folder / name).write_bytes((GRAPH / "model.bigdl").read_bytes() if name.endswith(".bigdl") else b"mine")
    assert name in run("convert", SGD, folder, "--to", "bigdl", "--force", status=2).err
    (folder / name).unlink()
    run("convert", SGD, folder, "--to", "bigdl", "--force")


def test_master_weights_are_written_in_place_of_their_rounded_copies(tmp_path):
    source = ckpttool.open(SGD)
    source.optimizers = [Optimizer("sgd", state={name: {"master": it} for name, it in source.weights.items()})]
    source.weights = {name: cast(it, dtypes.FLOAT16, name) for name, it in source.weights.items()}
    ckpttool.convert(source, tmp_path / "out", to="bigdl")
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(SGD))


def test_two_layers_with_one_name_in_pytorch_cannot_both_be_filled():
    # An unnamed layer goes by its position, which may be another layer's name.
    links = [TensorMapping("Linear5f.weight", "0.weight", (2,)), TensorMapping("0.weight", "0.weight", (2,))]
    with pytest.raises(RefusedError, match=r"both Linear5f\.weight and 0\.weight"):
        from_torch_form(Checkpoint({"0.weight": zeros(dtypes.FLOAT32, [2])}), links, Report())


def test_a_dtype_that_the_template_lacks_is_refused(tmp_path):
    with pytest.raises(RefusedError, match="as float32, so they cannot be bfloat16"):
        ckpttool.convert(SGD, tmp_path / "out", to="bigdl", dtype="bf16")
    ckpttool.convert(SGD, tmp_path / "out", to="bigdl", dtype="fp32")
