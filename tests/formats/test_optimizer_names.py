"""Optimizer indices get the right names, or none."""

import json
from itertools import count

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import FIXTURES, run
from support.torch_files import load_tree, save_tree

import ckpttool
from ckpttool import Checkpoint
from ckpttool.adapter import Layout, ReadRequest, Report, UsageError, WriteRequest, dtypes, from_numpy, full, item
from ckpttool.architectures.order import parameter_order
from ckpttool.errors import MissingFactError, RefusedError
from ckpttool.formats.torch.composing import compose
from ckpttool.formats.torch.naming import name_entries
from ckpttool.formats.torch.optimizers import read_optimizer

MODEL = {
    "embed.weight": (11, 4),
    **{
        f"blocks.{layer}.{name}": shape
        for layer in range(3)
        for name, shape in (("ln.weight", (4,)), ("fc.weight", (4, 4)), ("fc.bias", (4,)))
    },
    "head.weight": (7, 4),
}
MATRICES, VECTORS = ([name for name, shape in MODEL.items() if len(shape) == rank] for rank in (2, 1))


def training_dict(*optimizers, model=MODEL, slots=("exp_avg", "exp_avg_sq")):
    """Each weight and each of its slots is filled with the weight's number, so that a wrong name shows."""
    weights = {name: full(dtypes.FLOAT32, shape, number + 1) for number, (name, shape) in enumerate(model.items())}
    trees = []
    for groups in optimizers:
        indices, names = count(), [name for group in groups for name in group]
        state = {i: {slot: from_numpy(weights[n].numpy()) for slot in slots} for i, n in enumerate(names)}
        trees.append(
            {"state": state, "param_groups": [{"lr": 0.1, "params": [next(indices) for _ in g]} for g in groups]}
        )
    return {"model": weights, "optimizers": trees}


def named(tree, **options):
    checkpoint = Checkpoint(tree["model"], optimizers=[read_optimizer(optimizer) for optimizer in tree["optimizers"]])
    name_entries(checkpoint, ReadRequest({}, options))
    assert_no_wrong_name(checkpoint)
    return checkpoint.optimizers


def assert_no_wrong_name(checkpoint):
    for optimizer in checkpoint.optimizers:
        for name, slots in optimizer.state.items():
            assert (
                name.startswith("#")
                or "exp_avg" not in slots
                or slots["exp_avg"].tobytes() == checkpoint[name].tobytes()
            )


def groups_of(optimizer):
    return [group.params for group in optimizer.groups]


@pytest.mark.parametrize(
    "groups",
    [
        [list(MODEL)],
        [MATRICES, VECTORS],
        [VECTORS, MATRICES],
        [list(MODEL), []],
        [list(MODEL)[:-1]],
        [["head.weight"], list(MODEL)[:-1]],
        [["head.weight"]],
    ],
    ids=["one", "by rank", "vectors first", "an empty group", "frozen head", "head apart", "head alone"],
)
def test_usual_groupings_are_named(groups):
    (optimizer,) = named(training_dict(groups))
    assert groups_of(optimizer) == groups
    assert "the order of the state dict" in optimizer.named_by


@given(st.lists(st.sampled_from([0, 1, 2, None]), min_size=len(MODEL), max_size=len(MODEL)), st.booleans())
def test_any_frozen_set_is_named_rightly_or_not_at_all(homes, by_rank):
    trained = [name for name, home in zip(MODEL, homes, strict=True) if home is not None]
    groups = [[name for name in names if name in trained] for names in ((MATRICES, VECTORS) if by_rank else (MODEL,))]
    (optimizer,) = named(training_dict(groups))
    assert groups_of(optimizer) == groups or len(optimizer.unnamed) == len(trained)


def test_one_of_several_equal_layers_frozen_needs_the_user():
    groups = [[name for name in MODEL if not name.startswith("blocks.1.")]]
    (optimizer,) = named(training_dict(groups))
    assert len(optimizer.unnamed) == 8
    assert "8 of 11 parameters" in optimizer.named_by
    for pattern in ("blocks.1", "blocks.1.*"):
        assert groups_of(named(training_dict(groups), frozen=[pattern])[0]) == groups
    with pytest.raises(UsageError, match="matches no weight"):
        named(training_dict(groups), frozen=["layers.1"])
    with pytest.raises(UsageError, match="do not fit"):
        named(training_dict(groups), frozen=["embed"])


@pytest.mark.parametrize(
    ("model", "arrange"),
    [
        ({"q.weight": (4, 4), "k.weight": (4, 4), "v.weight": (4, 4), "w.weight": (7, 4)}, sorted),
        ({f"{n}.{kind}": (4, 4) for n in range(11) for kind in ("a", "b")} | {"z": (4,)}, sorted),
        ({"a.weight": (4, 4), "b.weight": (3, 4), "c.weight": (4, 4)}, reversed),
        (MODEL, lambda names: sorted(names[1:])),
    ],
    ids=["sorted", "layer 10 before 2", "reversed", "sorted and frozen"],
)
def test_a_script_that_reordered_its_parameters_gets_no_wrong_names(tmp_path, model, arrange):
    names = list(arrange(list(model)))
    source = save_tree(training_dict([names], model=model), tmp_path / "in.pt")
    assert len(ckpttool.open(source).optimizers[0].unnamed) == len(names)
    assert "--param-order" in run("convert", source, tmp_path / "out", "--to", "deepspeed", status=2).err
    (tmp_path / "order").write_text("\n".join(names))
    assert ckpttool.open(source, param_order=tmp_path / "order").optimizers[0].params == names


def trainer_folder(folder, model, groups, file="model.safetensors", **config):
    tree = training_dict(groups, model=model)
    folder.mkdir()
    ckpttool.convert(Checkpoint(tree["model"]), folder / file)
    save_tree(tree["optimizers"][0], folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 1, "train_batch_size": 2}')
    (folder / ("adapter_config.json" if "adapter" in file else "config.json")).write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize("version", ["4.44.2", "4.46.3", "4.47.0", None])
def test_gemma_2_has_the_order_of_the_release_that_saved_it(tmp_path, version):
    kinds = ["input", "post_attention", "pre_feedforward", "post_feedforward"]
    if version == "4.46.3":
        kinds.append(kinds.pop(1))
    groups = [["model.embed_tokens.weight"], [f"model.layers.0.{kind}_layernorm.weight" for kind in kinds]]
    model = {groups[0][0]: (9, 4), **dict.fromkeys(groups[1], (4,))}
    config = {"model_type": "gemma2", "transformers_version": version}
    checkpoint = ckpttool.open(trainer_folder(tmp_path / "checkpoint-1", model, groups, **config))
    assert_no_wrong_name(checkpoint)
    assert bool(checkpoint.optimizers[0].unnamed) == (version is None)


def test_an_adapter_that_fits_two_families_needs_its_base_config(tmp_path):
    names = [f"base_model.model.model.layers.0.self_attn.{p}_proj.lora_{m}.weight" for p in "vq" for m in "AB"]
    model = {name: (2, 4) if "lora_A" in name else (4, 2) for name in names}
    folder = trainer_folder(tmp_path / "checkpoint-1", model, [names, []], "adapter_model.safetensors")
    assert len(ckpttool.open(folder).optimizers[0].unnamed) == 4
    assert ckpttool.open(folder, config={"model_type": "xglm"}).optimizers[0].params == names


def test_buffers_are_passed_over():
    model = {"bn.weight": (4,), "bn.running_mean": (4,), "pe": (9, 4), "attn.bias": (1, 1, 3, 3), "fc.bias": (5,)}
    groups = [["bn.weight", "fc.bias"]]
    assert groups_of(named(training_dict(groups, model=model))[0]) == groups


def test_entries_without_state_and_factored_ones_are_named():
    tree = training_dict([list(MODEL)])
    state = tree["optimizers"][0]["state"]
    del state[2]
    state[0] = {"exp_avg_sq_row": full(dtypes.FLOAT32, (11,), 1), "exp_avg_sq_col": full(dtypes.FLOAT32, (4,), 1)}
    assert groups_of(named(tree)[0]) == [list(MODEL)]


def test_two_optimizers_are_named_unless_their_networks_look_alike():
    model = {"actor.weight": (3, 4), "actor.bias": (3,), "critic.weight": (1, 4), "critic.bias": (1,)}
    actor, critic = [list(model)[:2]], [list(model)[2:]]
    assert list(map(groups_of, named(training_dict(critic, actor, model=model)))) == [critic, actor]
    twins = {**model, "critic.weight": (3, 4), "critic.bias": (3,)}
    assert all(len(optimizer.unnamed) == 2 for optimizer in named(training_dict(critic, actor, model=twins)))


@pytest.mark.parametrize("as_json", [False, True])
def test_an_order_of_the_scripts_own_is_taken_from_a_file(tmp_path, as_json):
    groups = [list(MODEL)[:4:-1], list(MODEL)[4::-1]]
    source, order = save_tree(training_dict(groups), tmp_path / "own.pt"), tmp_path / "order"
    assert ckpttool.open(source).optimizers[0].unnamed
    order.write_text(json.dumps(groups) if as_json else "\n".join(f"module.{name}" for name in reversed(MODEL)))
    run("convert", source, tmp_path / "named.pt", "--param-order", order)
    rewritten = ckpttool.open(tmp_path / "named.pt")
    assert groups_of(rewritten.optimizers[0]) == groups
    assert_no_wrong_name(rewritten)


@pytest.mark.parametrize(
    ("text", "complaint"),
    [
        ("", "cannot be read"),
        ("[1]", "list of parameter names"),
        ("[", "cannot be read"),
        ("tail.weight", "has no tail"),
    ],
)
def test_a_bad_order_file_is_a_usage_error(tmp_path, text, complaint):
    source = save_tree(training_dict([list(MODEL)]), tmp_path / "own.pt")
    (tmp_path / "order").write_text(text)
    assert complaint in run("inspect", source, "--param-order", tmp_path / "order", status=2).err


def test_a_rewrite_keeps_the_indices_and_adds_no_names(tmp_path):
    tree = training_dict([VECTORS, MATRICES])
    run("convert", save_tree(tree, tmp_path / "in.pt"), tmp_path / "out.pt")
    (before,), (after,) = tree["optimizers"], load_tree(tmp_path / "out.pt")["optimizers"]
    assert after["param_groups"] == before["param_groups"]
    for index, slots in before["state"].items():
        np.testing.assert_array_equal(after["state"][index]["exp_avg"].numpy(), slots["exp_avg"].numpy())


def test_a_rewrite_has_the_progress_of_a_checkpoint_that_was_trained_further(tmp_path):
    progress = {"iter_num": 4, "meta": {"step": full(dtypes.INT64, (), 4)}, "config": {"steps": 4}}
    tree = {**training_dict([list(MODEL)]), **progress, "schedulers": [{"last_epoch": 4, "base_lrs": [0.1]}]}
    checkpoint = ckpttool.open(save_tree(tree, tmp_path / "in.pt"))
    checkpoint.trainer.step, checkpoint.trainer.scheduler = 6, {"last_epoch": 6, "base_lrs": [0.1]}
    written = compose(checkpoint, WriteRequest("out.pt", Layout(), True, Report(), {}))
    assert (written["iter_num"], item(written["meta"]["step"]), written["schedulers"][0]["last_epoch"]) == (6, 6, 6)
    assert written["config"] == {"steps": 4}


def test_state_that_no_group_lists_overwrites_nothing():
    (tree,) = training_dict([list(MODEL)[:3]])["optimizers"]
    tree["param_groups"][0]["params"].remove(0)
    assert len(read_optimizer(tree).state) == 3


def test_the_order_of_weights_from_another_format_names_nothing(tmp_path):
    """Here the stored order has the same shapes as the true one."""
    tree = training_dict([["b.weight", "a.weight"]], model={"a.weight": (2, 3), "b.weight": (2, 3)})
    folder = tmp_path / "checkpoint-1"
    folder.mkdir()
    run("convert", save_tree(tree["model"], tmp_path / "model.pt"), folder / "model.safetensors")
    save_tree(tree["optimizers"][0], folder / "optimizer.pt")
    (folder / "trainer_state.json").write_text('{"global_step": 1, "train_batch_size": 2}')
    run("convert", folder, tmp_path / "one.pt")
    run("convert", folder, tmp_path / "bin", "--to", "hf-trainer", "--weight-files", "bin")
    for path in (folder, tmp_path / "one.pt", tmp_path / "bin"):
        assert ckpttool.open(path).optimizers[0].unnamed == ["#0", "#1"]


def test_inspect_says_how_the_map_was_established():
    out = run("inspect", FIXTURES / "hf-trainer/llama-ddp2").out
    assert "the parameter order of LlamaForCausalLM, grouped by Trainer's weight-decay rule" in " ".join(out.split())


def test_an_order_that_depends_on_the_model_type_is_not_guessed():
    shapes = {"gate.weight": (2, 4), "experts.gate_up_proj": (2, 6, 4), "experts.down_proj": (2, 4, 3)}
    weights = {f"model.layers.0.mlp.{name}": full(dtypes.FLOAT32, shape, 1) for name, shape in shapes.items()}
    with pytest.raises(MissingFactError, match="model_type"):
        parameter_order(Checkpoint(weights))
    with pytest.raises(RefusedError, match="--param-order"):
        parameter_order(Checkpoint(weights, config={"model_type": "unheard_of"}))
    assert parameter_order(Checkpoint(weights, config={"model_type": "qwen3_moe"})).names[-1].endswith("gate.weight")
