"""Faults that a few steps of training hardly touch, whichever of the two checkpoints has them."""

import math
from collections import Counter
from functools import partial

import pytest
import torch
from safetensors.torch import save_file
from support.resuming import perceptron, trained_perceptron

import ckpttool

ADAM = partial(torch.optim.Adam, lr=0.01)


def edited(source, path, edit):
    state = torch.load(source)
    edit(state)
    torch.save(state, path)
    return path


def with_settings(**settings):
    return lambda state: state["optimizer"]["param_groups"][0].update(settings)


def reasons(one, other, model=perceptron, **arguments):
    """Why the comparison fails, in both orders. Each checkpoint passes against itself."""
    verify = partial(ckpttool.verify, model=model, **arguments)
    assert all(verify(path, against=path).ok for path in (one, other))
    results = verify(one, against=other), verify(other, against=one)
    assert [result.ok for result in results] == [False, False]
    return [result.reason for result in results]


@pytest.mark.parametrize(
    ("make", "settings"),
    [
        (ADAM, {"amsgrad": True}),
        (partial(torch.optim.SGD, lr=0.1, momentum=0.9), {"momentum": 0.9001}),
        (partial(torch.optim.Adagrad, lr=0.05), {"lr_decay": 1e-5}),
        (partial(torch.optim.RMSprop, lr=0.01), {"alpha": 0.98998}),
    ],
)
def test_every_setting_of_the_optimizer_must_agree(make, settings, tmp_path):
    trained_perceptron(tmp_path / "a.pt", make)
    bad = edited(tmp_path / "a.pt", tmp_path / "b.pt", with_settings(**settings))
    assert all(next(iter(settings)) in reason for reason in reasons(tmp_path / "a.pt", bad))


@pytest.mark.parametrize(
    ("key", "ours", "theirs"),
    [
        ("best", 0.5, math.inf),
        ("base_lrs", [0.01], [0.02]),
        ("milestones", Counter([100]), Counter([200])),
        ("_schedulers", [{"T_max": 100}], [{"T_max": 200}]),
    ],
)
def test_all_of_the_schedulers_state_must_agree(key, ours, theirs, tmp_path):
    trained_perceptron(tmp_path / "run.pt", ADAM)
    for name, value in ("a.pt", ours), ("b.pt", theirs):
        scheduler = {"last_epoch": 4, "_last_lr": [0.01], key: value}
        torch.save({**torch.load(tmp_path / "run.pt"), "scheduler": scheduler}, tmp_path / name)
    assert all(f"the scheduler's {key}" in reason for reason in reasons(tmp_path / "a.pt", tmp_path / "b.pt"))


def with_tensors(**tensors):
    """A factory whose model also has these parameters and buffers, which no batch reaches."""

    def factory():
        model, batches, loss = perceptron()
        for name, value in tensors.items():
            if isinstance(value, torch.nn.Parameter):
                model.register_parameter(name, torch.nn.Parameter(value.clone()))
            else:
                model.register_buffer(name, value.clone())
        return model, batches, loss

    return factory


def test_a_parameter_that_only_one_optimizer_holds(tmp_path):
    factory = with_tensors(spare=torch.nn.Parameter(torch.ones(3)))
    model = factory()[0]
    for name, first in ("a.pt", 0), ("b.pt", 1):
        optimizer = ADAM(list(model.named_parameters())[first:])
        torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 0}, tmp_path / name)
    assert all("spare" in reason for reason in reasons(tmp_path / "a.pt", tmp_path / "b.pt", factory))


@pytest.mark.parametrize(
    ("ours", "theirs"), [([1, 2, 3], [1, 2, 4]), ([True, False], [True, True]), ([0, -math.inf], [0.0, 0.0])]
)
def test_buffers_of_any_type_must_agree(ours, theirs, tmp_path):
    for name, values in ("a.pt", ours), ("b.pt", theirs):
        factory = with_tensors(table=torch.tensor(values))
        torch.save(factory()[0].state_dict(), tmp_path / name)
    assert ckpttool.verify(tmp_path / "a.pt", model=factory, reload=True).ok
    assert all("table differs" in reason for reason in reasons(tmp_path / "a.pt", tmp_path / "b.pt", factory))


def normed():
    model, batches, loss = perceptron()
    return model.append(torch.nn.BatchNorm1d(3)), batches, loss


def test_a_running_statistic_that_is_nan(tmp_path):
    model = normed()[0]
    model[3].running_mean[1] = math.nan
    torch.save(model.state_dict(), tmp_path / "bad.pt")
    result = ckpttool.verify(tmp_path / "bad.pt", model=normed)
    assert (result.ok, result.failed_tensor) == (False, "3.running_mean")


def test_an_evaluation_that_is_not_finite(tmp_path):
    def factory():
        return normed()[0], None, lambda model, batch: model(batch["input"]).square().mean()

    save_file({"input": torch.randn(8, 5, generator=torch.Generator().manual_seed(0))}, tmp_path / "rows.safetensors")
    arguments = dict.fromkeys(("data", "eval_data"), tmp_path / "rows.safetensors")
    model = factory()[0]
    torch.save(model.state_dict(), tmp_path / "sound.pt")
    assert ckpttool.verify(tmp_path / "sound.pt", model=factory, **arguments, reload=True).ok
    model[3].running_var[1] = -5
    torch.save(model.state_dict(), tmp_path / "bad.pt")
    result = ckpttool.verify(tmp_path / "bad.pt", model=factory, **arguments)
    assert (result.ok, result.reason) == (False, "the evaluation loss before training is nan")
