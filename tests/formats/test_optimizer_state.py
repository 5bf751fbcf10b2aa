"""State that is not plain Adam's is seen, kept or refused, and never taken for Adam's."""

import pytest
import torch
import transformers
from support import FIXTURES, contents, run, writable_copy
from support.models import tiny, train
from support.torch_files import edit_tree

import ckpttool

NESTED = "__bnb_optimizer_quant_state__"
FIRST = "model.embed_tokens.weight"
SMALL = {"num_hidden_layers": 2}


def training_file(path, change=lambda tree: None, build=torch.optim.AdamW, dtype=torch.float32):
    model = tiny("llama", **SMALL)
    optimizer = build(model.parameters(), lr=1e-3)
    train(model, optimizer, 2)
    weights = {name: weight.to(dtype) for name, weight in model.state_dict().items()}
    tree = {"model": weights, "optimizer": optimizer.state_dict(), "step": 2}
    change(tree)
    torch.save(tree, path)
    model.config.to_json_file(path.with_name("config.json"))
    return path, "--config", path.with_name("config.json")


def state_of(path):
    return torch.load(path)["optimizer"]["state"]


def plain_group(tree, **settings):
    (group,) = tree["optimizer"]["param_groups"]
    kept = {key: group[key] for key in ("lr", "betas", "eps", "weight_decay", "params")}
    tree["optimizer"]["param_groups"] = [kept | settings]


def as_bitsandbytes(tree):
    plain_group(tree)
    state = tree["optimizer"]["state"]
    for index, slots in state.items():
        state[index] = {"step": 2, NESTED: {"state1": slots["exp_avg"], "state2": slots["exp_avg_sq"]}}


def as_lamb(tree):
    plain_group(tree, bias_correction=True, grad_averaging=True, max_grad_norm=1.0)


def as_schedule_free(tree):
    plain_group(tree, r=0.0, k=2, warmup_steps=0, train_mode=False, weight_sum=1.0, foreach=True)
    for slots in tree["optimizer"]["state"].values():
        slots["z"] = slots.pop("exp_avg")


def as_bare_muon(tree):
    (group,) = tree["optimizer"]["param_groups"]
    tree["optimizer"]["param_groups"] = [{"lr": 0.02, "weight_decay": 0, "momentum": 0.95, "params": group["params"]}]
    state = tree["optimizer"]["state"]
    state |= {index: {"momentum_buffer": slots["exp_avg"]} for index, slots in state.items()}


def test_nested_moments_are_validated_and_compared(tmp_path):
    def spoiled(tree):
        as_bitsandbytes(tree)
        tree["optimizer"]["state"][0][NESTED]["state1"].fill_(float("nan"))

    (sound, *_), (bad, *_) = (
        training_file(tmp_path / "a.pt", as_bitsandbytes),
        training_file(tmp_path / "b.pt", spoiled),
    )
    run("validate", sound)
    key = f"optim/{FIRST}/{NESTED}.state1"
    assert key in run("validate", bad, status=1).text
    assert [difference.name for difference in ckpttool.diff(sound, bad).differences] == [key]


@pytest.mark.parametrize("between", ["torch", "safetensors", "hdf5", "raw", "ranks", "dcp"])
def test_nested_moments_survive_a_round_trip(tmp_path, between):
    source, *_ = training_file(tmp_path / "in.pt", as_bitsandbytes)
    run("convert", source, tmp_path / "between", "--to", between, "--with-state", "--check")
    run("convert", tmp_path / "between", tmp_path / "out.pt", "--with-state")
    before, after = contents(ckpttool.open(source)), contents(ckpttool.open(tmp_path / "out.pt"))
    assert sum(NESTED in key for key in before) == 42
    assert after.items() >= before.items()
    written = next(iter(state_of(tmp_path / "out.pt").values()))
    assert torch.equal(written[NESTED]["state2"], state_of(source)[0][NESTED]["state2"])


@pytest.mark.parametrize(
    "flags",
    [
        "--to deepspeed --zero 2",
        "--to deepspeed --zero 2 --allow-loss",
        "--to ranks --tp 2",
        "--to megatron",
        "--to infinitrain",
        "--to torch --state-dtype bf16",
    ],
)
def test_nested_moments_are_not_cut_flattened_or_dropped(tmp_path, flags):
    source, *config = training_file(tmp_path / "in.pt", as_bitsandbytes)
    said = run("reshard", source, tmp_path / "out", *config, *flags.split(), status=2).err
    assert NESTED in said or "unknown" in said


def test_nested_moments_of_zero_partitions_are_shown_for_every_rank(tmp_path):
    def nested(tree):
        state = tree["optimizer_state_dict"]["base_optimizer_state"]["state"]
        for slots in state.values():
            slots[NESTED] = {"state1": slots.pop("exp_avg"), "state2": slots.pop("exp_avg_sq")}

    source = writable_copy(FIXTURES / "deepspeed/zero2_gpt2_fp32_dp4/checkpoint", tmp_path / "source")
    for path in source.rglob("*optim_states.pt"):
        edit_tree(path, nested)
    assert f"zero.0.0.rank3.{NESTED}.state2" in ckpttool.open(source).extras
    assert NESTED in run("reshard", source, tmp_path / "out", "--dp", 2, status=2).err


@pytest.mark.parametrize(
    ("build", "kind"),
    [
        *((getattr(torch.optim, name), name.lower()) for name in ["Adam", "AdamW", "NAdam", "RAdam", "Adamax", "SGD"]),
        *((getattr(torch.optim, name), name.lower()) for name in ["Adagrad", "Adadelta", "RMSprop", "Adafactor"]),
        (lambda parameters, lr: torch.optim.Muon([p for p in parameters if p.ndim == 2], lr), "muon"),
        (lambda parameters, lr: transformers.Adafactor(parameters, lr, relative_step=False, beta1=0.9), "adafactor"),
        (lambda parameters, lr: torch.optim.AdamW([{"params": parameters, "note_of_the_script": 1}], lr), "adamw"),
        (torch.optim.Rprop, None),
        (torch.optim.ASGD, None),
    ],
)
def test_real_optimizers_are_named(tmp_path, build, kind):
    source, *config = training_file(tmp_path / "in.pt", build=build)
    assert ckpttool.open(source).optimizers[0].kind == kind
    if kind in ("muon", "adafactor"):
        assert f"{kind} at step" in run("verify", source, *config).out


@pytest.mark.parametrize("change", [as_lamb, as_schedule_free, as_bare_muon, as_bitsandbytes])
def test_an_unknown_kind_stays_unknown(tmp_path, change):
    source, *config = training_file(tmp_path / "in.pt", change)
    assert ckpttool.open(source).optimizers[0].kind is None
    assert "an unknown optimizer" in run("verify", source, *config, status=2).err
    for target in ("megatron", "infinitrain", "deepspeed"):
        run("convert", source, tmp_path / "out", *config, "--to", target, status=2)
    run("convert", source, tmp_path / "trainer", *config, "--to", "hf-trainer")
    (written,) = ckpttool.open(tmp_path / "trainer").optimizers
    assert written.kind is None
    assert "amsgrad" not in written.groups[0].settings


def remainder_form(master):
    """As Transformer Engine's kernel splits a master."""
    bits = master.view(torch.int32)
    return ((bits + 0x8000) >> 16).to(torch.int16).view(torch.bfloat16), bits.to(torch.int16)


@pytest.mark.parametrize("remainders", [False, True])
def test_transformer_engines_masters_are_used_and_written_back(tmp_path, remainders):
    masters = {}

    def as_engine(tree):
        plain_group(tree, bias_correction=True, step=2)
        masters.update(tree["model"])
        for (name, master), slots in zip(masters.items(), tree["optimizer"]["state"].values(), strict=True):
            tree["model"][name], low = remainder_form(master)
            slots["master_param"] = low if remainders else master

    source, *config = training_file(tmp_path / "in.pt", as_engine)
    run("validate", source)
    run("convert", source, tmp_path / "wide.pt", "--weights-only", "--dtype", "fp32")
    assert all(map(torch.equal, torch.load(tmp_path / "wide.pt").values(), masters.values()))
    run("convert", source, tmp_path / "zero", *config, "--to", "deepspeed")
    zero = ckpttool.open(tmp_path / "zero")
    assert torch.equal(zero.masters()[FIRST].torch(), masters[FIRST])
    assert "master_remainder" not in zero.optimizers[0].state[FIRST]
    run("convert", source, tmp_path / "narrow.pt", "--state-dtype", "bf16")
    run("convert", source, tmp_path / "trainer", *config, "--to", "hf-trainer")
    for state in state_of(tmp_path / "narrow.pt"), torch.load(tmp_path / "trainer/optimizer.pt")["state"]:
        assert torch.equal(state[0]["master_param"], state_of(source)[0]["master_param"])


def test_a_master_that_is_not_its_weight_is_not_exported(tmp_path):
    def displaced(tree):
        for slots in tree["optimizer"]["state"].values():
            slots["master_param"] = slots["exp_avg"]

    source, *_ = training_file(tmp_path / "in.pt", displaced, dtype=torch.bfloat16)
    said = run("convert", source, tmp_path / "out.safetensors", "--dtype", "fp32", "--allow-loss", status=2).err
    assert "its master copy" in said
    assert not (tmp_path / "out.safetensors").exists()


@pytest.mark.parametrize("says_so", [False, True])
def test_megatrons_remainders_are_never_weights(tmp_path, says_so):
    def as_remainders(tree):
        for by_dtype in (value for key, value in tree.items() if isinstance(key, int)):
            for buffer in by_dtype.values():
                bits = buffer["param"].numpy().view("i4")
                buffer["param"] = ckpttool.adapter.from_numpy(bits.astype("i2").astype("f4"))

    original = FIXTURES / "megatron/llama_legacy_distopt_tp2_dp2"
    source = writable_copy(original, tmp_path / "source")
    for path in source.rglob("distrib_optim.pt"):
        edit_tree(path, as_remainders)
    for path in source.rglob("model_optim_rng.pt"):
        edit_tree(path, lambda tree: tree["args"].state.update(use_precision_aware_optimizer=says_so))
    export = ("--to", "safetensors", "--dtype", "fp32")
    run("convert", source, tmp_path / "out", *export, status=0 if says_so else 2)
    if says_so:
        run("convert", original, tmp_path / "expected", *export)
        assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(tmp_path / "expected"))
        run("validate", source)
        assert "remainders" in run("reshard", source, tmp_path / "resharded", "--pp", 2, status=2).err
        run("reshard", source, tmp_path / "resharded", "--pp", 2, "--allow-loss")
        whole, expected = (ckpttool.open(path).masters() for path in (tmp_path / "resharded", original))
        assert all(whole[name].tobytes() == master.tobytes() for name, master in expected.items())


@pytest.mark.parametrize(
    ("change", "complaint"),
    [
        (lambda tree: None, None),
        (lambda tree: tree["ema"][FIRST].mul_(1.0001), f"ema.{FIRST} differs"),
        (lambda tree: tree.pop("ema"), "missing from one"),
        (lambda tree: tree["scaler"].update(scale=8.0), "loss scales: 1024.0 against 8.0"),
        (lambda tree: tree.pop("scaler"), "loss scales: 1024.0 against none"),
    ],
)
def test_verify_compares_the_ema_and_the_loss_scale(tmp_path, change, complaint):
    def with_both(tree):
        tree["ema"] = {name: weight * 0.9 for name, weight in tree["model"].items()}
        tree["scaler"] = {"scale": 1024.0, "growth_factor": 2.0}

    source, *config = training_file(tmp_path / "a.pt", with_both)
    other, *_ = training_file(tmp_path / "b.pt", lambda tree: (with_both(tree), change(tree)))
    said = run("verify", source, *config, "--against", other, "--steps", 2, status=1 if complaint else 0).text
    assert complaint is None or complaint in " ".join(said.split())


@pytest.mark.parametrize("key", ["rng", "rng_state"])
def test_bare_rank_files_keep_each_ranks_generator(tmp_path, key):
    (tmp_path / "ranks").mkdir()
    states = [torch.Generator().manual_seed(rank).get_state() for rank in range(2)]
    for rank, state in enumerate(states):
        tree = {"model": {"w": torch.full((2, 3), float(rank))}, key: [state] if key == "rng" else state}
        torch.save(tree, tmp_path / f"ranks/rank{rank}.pt")
    (tmp_path / "rules.toml").write_text('[[tensor]]\nmatch = "w"\nsplit = 0\n')
    run("convert", tmp_path / "ranks", tmp_path / "out.pt", "--from", "ranks", "--rules", tmp_path / "rules.toml")
    kept = [state if key == "rng" else state[key] for state in torch.load(tmp_path / "out.pt")["rng"]]
    assert [state.tolist() for state in kept] == [state.tolist() for state in states]
