import hashlib
import json
import zipfile

import h5py
import pytest
from support import FIXTURES, contents, run, writable_copy
from support.ranks import ORACLES, Call, run_ranks

import ckpttool

SAMPLES = FIXTURES / "keras"
SCRIPT = ORACLES / "keras_models.py"
ADAM = {"momentum": "exp_avg", "velocity": "exp_avg_sq", "velocity_hat": "max_exp_avg_sq", "average": "ema"}
SLOTS = {
    **dict.fromkeys(("mixed.keras", "nadam.keras", "scaled.keras", "legacy.h5"), ADAM),
    **dict.fromkeys(("adam.weights.h5", "amsgrad.weights.h5"), ADAM),
    **dict.fromkeys(("sgd.keras", "scheduled.keras"), {"momentum": "momentum_buffer"}),  # noqa: RUF024
    "rmsprop.keras": {"velocity": "square_avg", "momentum": "momentum_buffer", "average_gradient": "grad_avg"},
    **dict.fromkeys(("sharded.weights.json", "sharded_00001.weights.h5"), {"momentum": "exp_avg", "norm": "exp_inf"}),  # noqa: RUF024
    "folder": {"accumulated_grad": "square_avg", "accumulated_delta_var": "acc_delta"},
}


def digest(tensor):
    return hashlib.sha1(tensor.tobytes()).hexdigest()


def slots_of(checkpoint):
    return sorted(
        (digest(checkpoint[name]), slot, digest(value))
        for name, entry in checkpoint.optimizers[0].state.items()
        for slot, value in entry.items()
        if value.ndim
    )


def expected_slots(truth, names):
    return sorted((weight, names[slot], value) for weight, slot, value in truth["slots"])


def resume_in_torch(file, data):
    """The next losses of `sgd.keras`, which is a chain of dense layers, under PyTorch's own optimizer."""
    import torch

    state = torch.load(file)
    weights = {name: tensor.requires_grad_() for name, tensor in state["model"].items()}
    (group,) = state["optimizer"]["param_groups"]
    optimizer = torch.optim.SGD([weights[name] for name in group["param_names"]])
    optimizer.load_state_dict(state["optimizer"])
    losses = []
    for _ in range(3):
        x, tensors = torch.tensor(data), iter(weights.values())
        for kernel in tensors:
            x = x @ kernel + next(tensors)
        loss = (x - 1).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("keras")
    return folder, run_ranks(SCRIPT, Call("save", 0, folder))[0][0]


@pytest.mark.oracle
@pytest.mark.parametrize("name", SLOTS)
def test_each_slot_is_with_the_variable_that_keras_gives_it_to(saved, name):
    truth = saved[1].get(name) or saved[1]["sharded.weights.json"]
    checkpoint = ckpttool.open(saved[0] / name)
    assert sorted(map(digest, checkpoint.weights.values())) == sorted(truth["weights"])
    assert slots_of(checkpoint) == expected_slots(truth, SLOTS[name])
    assert (checkpoint.format, checkpoint.trainer.step) == ("keras", 3)
    assert checkpoint.trainer.loss_scale == (64 if name == "scaled.keras" else None)
    run("validate", saved[0] / name)


@pytest.mark.oracle
def test_what_the_file_cannot_decide_stays_unnamed_until_the_user_says(saved, tmp_path):
    folder, truth = saved
    for name in ("frozen.weights.h5", "twins.weights.h5", "adafactor.keras"):
        assert all(entry.startswith("#") for entry in ckpttool.open(folder / name).optimizers[0].state)
    told = ckpttool.open(folder / "frozen.weights.h5", frozen=["layers/dense_1/*"])
    assert slots_of(told) == expected_slots(truth["frozen.weights.h5"], ADAM)
    layers = ("dense", "block/up", "block/down", "dense_1", "dense_2")
    (tmp_path / "order").write_text("\n".join(f"layers/{layer}/vars/{n}" for layer in layers for n in range(2)))
    told = ckpttool.open(folder / "twins.weights.h5", param_order=tmp_path / "order")
    assert slots_of(told) == expected_slots(truth["twins.weights.h5"], ADAM)


@pytest.mark.oracle
def test_pytorch_continues_with_the_losses_of_keras(saved, tmp_path):
    run("convert", saved[0] / "sgd.keras", tmp_path / "out.pt")
    losses = resume_in_torch(tmp_path / "out.pt", saved[1]["data"])
    assert losses == pytest.approx(saved[1]["sgd.keras"]["losses"], rel=1e-5)


@pytest.mark.oracle
def test_momentum_scaled_by_a_scheduled_rate_is_not_converted(saved, tmp_path):
    assert "learning rate" in run("convert", saved[0] / "scheduled.keras", tmp_path / "out.pt", status=2).err


def test_keras_2_names_its_slots_and_settings():
    (optimizer,) = ckpttool.open(SAMPLES / "keras2.h5").optimizers
    with h5py.File(SAMPLES / "keras2.h5") as file:
        truth = file["optimizer_weights/Adam/v/bn/gamma:0"][...]
    assert (optimizer.state["model_weights/bn/bn/gamma:0"]["exp_avg_sq"].numpy() == truth).all()
    assert (optimizer.kind, optimizer.step, optimizer.rule) == ("adam", 4, {"eps_before_correction": True})
    assert optimizer.groups[0].settings["betas"] == (0.9, 0.999)


def test_the_rate_decay_of_keras_2_is_reported(tmp_path):
    with h5py.File(writable_copy(SAMPLES / "keras2.h5", tmp_path / "a.h5"), "a") as file:
        training = json.loads(file.attrs["training_config"])
        training["optimizer_config"]["config"]["decay"] = 0.01
        file.attrs["training_config"] = json.dumps(training)
    assert "1 + 0.01 * step" in run("convert", tmp_path / "a.h5", tmp_path / "out.pt").out


@pytest.mark.parametrize("name", ["sgd.keras", "adam.weights.h5", "legacy.h5"])
def test_the_flat_form_keeps_everything_even_as_hdf5(tmp_path, name):
    run("convert", SAMPLES / name, tmp_path / "flat.h5", "--with-state")
    before, after = ckpttool.open(SAMPLES / name), ckpttool.open(tmp_path / "flat.h5")
    assert (after.format, contents(after), after.native) == ("hdf5", contents(before), before.native)
    assert (after.optimizers[0].rule, after.optimizers[0].groups) == (
        before.optimizers[0].rule,
        before.optimizers[0].groups,
    )


@pytest.mark.parametrize(
    ("name", "dataset"),
    [
        ("adam.weights.h5", "optimizer/vars/5"),
        ("adam.weights.h5", "layers/dense_1/vars/0"),
        ("keras2.h5", "model_weights/head/head/bias:0"),
        ("keras2.h5", "optimizer_weights/Adam/m/head/bias:0"),
    ],
)
def test_a_missing_variable_is_named(tmp_path, name, dataset):
    with h5py.File(writable_copy(SAMPLES / name, tmp_path / name), "a") as file:
        del file[dataset]
    (finding,) = run("validate", tmp_path / name, "--json", status=1).json["findings"]
    assert (finding["code"], finding["tensor"]) == ("keras-variable-missing", dataset)


@pytest.mark.parametrize(
    ("dataset", "said"),
    [("layers/dense/vars/1", "shape [6]"), ("layers/dense_2/vars/1", "shape [3]"), ("optimizer/vars/17", "15 slots")],
)
def test_a_missing_last_variable_is_found_by_the_slots(tmp_path, dataset, said):
    with h5py.File(writable_copy(SAMPLES / "adam.weights.h5", tmp_path / "a.weights.h5"), "a") as file:
        del file[dataset]
    (finding,) = run("validate", tmp_path / "a.weights.h5", "--json", "--strict", status=1).json["findings"]
    assert finding["code"] == "keras-variable-missing"
    assert said in finding["message"]


def test_a_flipped_bit_in_a_keras_archive_is_found(tmp_path):
    data = bytearray((SAMPLES / "sgd.keras").read_bytes())
    data[data.index(ckpttool.open(SAMPLES / "sgd.keras")["layers/dense/vars/0"].tobytes())] ^= 1
    (tmp_path / "bad.keras").write_bytes(data)
    assert "checksum" in run("convert", tmp_path / "bad.keras", tmp_path / "out.safetensors", status=2).err


def test_a_compressed_archive_reads_the_same(tmp_path):
    with (
        zipfile.ZipFile(SAMPLES / "sgd.keras") as old,
        zipfile.ZipFile(tmp_path / "z", "w", zipfile.ZIP_DEFLATED) as new,
    ):
        for name in old.namelist():
            new.writestr(name, old.read(name))
    assert contents(ckpttool.open(tmp_path / "z")) == contents(ckpttool.open(SAMPLES / "sgd.keras"))


@pytest.mark.parametrize(
    ("sample", "older", "newer"),
    [
        ("sgd.keras", "model-9-0.51.keras", "model-10-0.42.keras"),
        ("adam.weights.h5", "resnet50_9.weights.h5", "resnet50_10.weights.h5"),
        ("keras2.h5", "weights.09-0.51.hdf5", "weights.10-0.42.hdf5"),
    ],
)
def test_a_folder_of_model_checkpoints_is_a_run_that_counts_epochs(tmp_path, sample, older, newer):
    for name in (older, newer):
        writable_copy(SAMPLES / sample, tmp_path / name)
    assert [entry.step for entry in ckpttool.list_run(tmp_path).checkpoints] == [9, 10]
    assert ckpttool.latest(tmp_path) == str(tmp_path / newer)
