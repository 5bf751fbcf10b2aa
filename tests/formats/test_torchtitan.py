"""torchtitan's folders, in each release's names."""

import hashlib
import json
import pickle

import pytest
import torch
import torch.distributed.checkpoint as dcp
from support import FIXTURES, contents, run
from support.models import TOKENS, logits, saved, tiny, trained
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict

import ckpttool

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")
RELEASES = ("0.2.2", "0.3.0", "0.4.0")
SAMPLE = FIXTURES / "torchtitan"


def with_optimizer(folder, model_type, **changes):
    """A training script's file, and the model's folder."""
    model = tiny(model_type, num_hidden_layers=3, **changes)
    optimizer = trained(model)
    model.save_pretrained(folder / "hf")
    torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": 2}, folder / "run.pt")
    return folder / "run.pt", folder / "hf"


def keys_of(folder):
    return set(dcp.FileSystemReader(folder).read_metadata().state_dict_metadata)


@pytest.mark.parametrize("model_type", ["llama", "qwen3", "qwen3_moe", "deepseek_v3"])
def test_there_and_back_through_each_release(tmp_path, model_type):
    source, hf = with_optimizer(tmp_path, model_type, tie_word_embeddings=model_type == "qwen3")
    last = source
    for release in RELEASES:
        run("convert", last, tmp_path / release, "--to", "torchtitan", "--torchtitan", release, "--config", hf)
        last = tmp_path / release
        assert ckpttool.open(last).format == "torchtitan"
        assert {"train_state.step", "lr_scheduler.last_epoch"} <= keys_of(last)
        run("validate", last)
    run("convert", last, tmp_path / "out", "--to", "hf")
    assert torch.equal(logits(tmp_path / "out"), logits(hf))
    for name, path in (("a", source), ("b", last)):
        run("convert", path, tmp_path / f"{name}.safetensors", "--with-state", "--names", "hf", "--config", hf)
    assert contents(ckpttool.open(tmp_path / "a.safetensors")) == contents(ckpttool.open(tmp_path / "b.safetensors"))


def test_the_real_sample_has_torchtitans_own_export(tmp_path):
    run("convert", SAMPLE / "step-4", tmp_path / "hf", "--to", "hf", "--config", SAMPLE / "model.json")
    digests = {n: hashlib.sha1(t.tobytes()).hexdigest()[:12] for n, t in ckpttool.open(tmp_path / "hf").weights.items()}
    assert digests == json.loads((SAMPLE / "digests.json").read_text())
    run("convert", tmp_path / "hf", tmp_path / "back", "--to", "torchtitan")
    assert keys_of(tmp_path / "back") == set(ckpttool.open(SAMPLE / "step-4").weights)
    assert ckpttool.open(tmp_path / "back").format == "torchtitan"


def test_it_is_still_a_dcp_folder(tmp_path):
    script, hf = with_optimizer(tmp_path, "llama")
    run("reshard", script, source := tmp_path / "step-2", "--to", "torchtitan", "--dp", 3, "--config", hf)
    run("convert", source, tmp_path / "dcp", "--to", "dcp")
    run("reshard", source, tmp_path / "forced", "--from", "dcp", "--dp", 2)
    run("reshard", source, tmp_path / "own", "--dp", 2)
    assert keys_of(source) == keys_of(tmp_path / "dcp") == keys_of(tmp_path / "forced") == keys_of(tmp_path / "own")
    assert ckpttool.open(source).trainer.scheduler["last_epoch"] == 2


def fused_run(folder):
    """As release 0.3.0 saves: the optimizer trains wqkv, and the weights are stored apart."""
    hf = saved(folder / "hf", num_hidden_layers=1)
    for release in RELEASES[1:]:
        run("convert", hf, folder / f"{release}.pt", "--names", f"torchtitan-{release}")
    weights, fused = (torch.load(folder / f"{release}.pt") for release in RELEASES[1:])
    params = {n: t for n, t in weights.items() if "qkv" not in n} | {n: t for n, t in fused.items() if "qkv" in n}
    optimizer = {}
    for name, value in params.items():
        slots = {"step": torch.tensor(2.0), "exp_avg": value / 2, "exp_avg_sq": value**2}
        settings = {"lr": 0.1, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.1}
        optimizer |= {f"state.{name}.{key}": each for key, each in slots.items()}
        optimizer |= {f"param_groups.{name}.{key}": each for key, each in settings.items()}
    loader = {"dp_rank_0": pickle.dumps(0), "world_size": 1}
    state = {"train_state": {"step": 2, "ntokens_seen": 9}, "optimizer": optimizer, "dataloader": loader}
    dcp.save({**state, **weights}, checkpoint_id=folder / "step-2")
    return folder / "step-2", hf


def test_fused_moments_follow_weights_that_are_stored_apart(tmp_path):
    source, hf = fused_run(tmp_path)
    run("validate", source)
    for name, facts in (("plain", []), ("known", ["--config", hf])):
        run("convert", source, tmp_path / name, "--to", "torchtitan", *facts)
        assert keys_of(tmp_path / name) == keys_of(source)
        run("convert", tmp_path / name, tmp_path / f"{name}.safetensors", "--with-state", "--names=hf", "--config", hf)
        result = ckpttool.open(tmp_path / f"{name}.safetensors")
        for key, weight in result.weights.items():
            assert (result[f"optim/{key}/exp_avg"].numpy() == weight.numpy() / 2).all()


def test_a_bias_that_transformers_lacks_is_a_loss_unless_it_is_zero(tmp_path):
    hf = saved(tmp_path / "hf", "qwen3_moe", num_hidden_layers=1)
    run("convert", hf, tmp_path / "titan.pt", "--names", "torchtitan-0.2.2")
    run("convert", tmp_path / "titan.pt", tmp_path / "zero", "--to", "hf", "--config", hf)
    weights = torch.load(tmp_path / "titan.pt")
    weights["layers.0.moe.expert_bias"][1] = 0.5
    dcp.save(weights, checkpoint_id=tmp_path / "step-1")
    arguments = ("convert", tmp_path / "step-1", tmp_path / "out", "--to", "hf", "--config", hf)
    assert "expert_bias is not zero" in run(*arguments, status=2).err


def test_the_config_and_not_the_names_chooses_the_family(tmp_path):
    hf = saved(tmp_path / "hf", num_hidden_layers=1)
    run("convert", hf, tmp_path / "titan.pt", "--names", "torchtitan-0.4.0")
    dcp.save(torch.load(tmp_path / "titan.pt"), checkpoint_id=tmp_path / "step-1")
    config = json.loads((hf / "config.json").read_text())
    for model_type, message in ((None, "model_type"), ("granite", "is not known")):
        (tmp_path / "config.json").write_text(json.dumps({**config, "model_type": model_type}))
        arguments = ("convert", tmp_path / "step-1", tmp_path / "out", "--to", "hf", "--allow-loss")
        assert message in run(*arguments, "--config", tmp_path / "config.json", status=2).err


@pytest.mark.parametrize(
    ("model_type", "changes", "message"),
    [
        ("llama", {"attention_bias": True}, "has no biases"),
        ("llama", {"hidden_act": "gelu"}, "hidden_act=gelu"),
        ("llama", {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "rope_type=linear"),
        ("gemma", {}, "cannot be given"),
    ],
)
def test_a_model_that_torchtitan_cannot_build_is_refused(tmp_path, model_type, changes, message):
    hf = saved(tmp_path / "hf", model_type, num_hidden_layers=1, **changes)
    assert message in run("convert", hf, tmp_path / "out", "--to", "torchtitan", status=2).err


def test_dcp_load_fills_a_flat_optimizer_and_a_scheduler(tmp_path):
    source, hf = with_optimizer(tmp_path, "qwen3")
    run("reshard", source, tmp_path / "step-2", "--to=torchtitan", "--torchtitan=0.2.2", "--dp=3", "--config", hf)
    model = torch.nn.Module()
    model.tok_embeddings = torch.nn.Embedding(50, 48)
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    flat = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(flatten_optimizer_state_dict=True))
    state = {"optimizer": flat, "lr_scheduler": scheduler.state_dict(), "train_state": {"step": 0, "ntokens_seen": 1}}
    dcp.load({**state, **model.state_dict()}, checkpoint_id=tmp_path / "step-2")
    stored = torch.load(source)
    assert torch.equal(model.tok_embeddings(TOKENS), stored["model"]["model.embed_tokens.weight"][TOKENS])
    assert torch.equal(flat["state.tok_embeddings.weight.exp_avg"], stored["optimizer"]["state"][0]["exp_avg"])
    assert (state["train_state"]["step"], state["lr_scheduler"]["last_epoch"]) == (2, 2)
