"""transformers reproduces, from our exports, the losses that InfiniTrain and llm.c recorded."""

import json
import shutil

import numpy as np
import pytest
from support import FIXTURES, corpus, run
from support.llmc import GPT2_RUN, LLAMA_RUN, SEED_RUN, STEP, records, words

import ckpttool

pytestmark = pytest.mark.oracle

LLAMA_FACTS = {"rope_theta": 5e5, "rms_norm_eps": 1e-5}


def exported(source, folder, assume=None):
    import torch
    from transformers import AutoModelForCausalLM

    ckpttool.convert(source, folder, to="hf", assume=assume, sync=False)
    model, loading = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(loading.values()), loading
    return model.train()


def loss_of(model, tokens, rows):
    import torch

    tokens = torch.tensor(np.asarray(tokens, np.int64))
    logits = model(tokens[:-1].view(rows, -1)).logits
    return torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens[1:])


def continued(source, tokens_file, scratch, assume=None, rates=None):
    """The losses of three more steps of 4 rows of 8 tokens. Everything else comes from the checkpoint."""
    import torch

    model = exported(source, scratch / "hf", assume)
    ckpttool.convert(source, scratch / "state.safetensors", with_state=True, names="hf", assume=assume, sync=False)
    checkpoint = ckpttool.open(scratch / "state.safetensors")
    (ours,) = checkpoint.optimizers
    kind = {"adam": torch.optim.Adam, "sgd": torch.optim.SGD}[ours.kind]
    optimizer = kind(model.parameters(), **ours.groups[0].settings)
    for name, parameter in model.named_parameters():
        if ours.state:
            slots = {slot: tensor.torch() for slot, tensor in ours.state[name].items()}
            optimizer.state[parameter] = {"step": torch.tensor(float(ours.step)), **slots}
    tokens = np.fromfile(tokens_file, "<u2" if words(tokens_file)[1] == 1 else "<u4", offset=1024)
    losses = []
    for batch in range(checkpoint.trainer.batches, checkpoint.trainer.batches + 3):
        if rates and losses:
            optimizer.param_groups[0]["lr"] = rates[batch]
        loss = loss_of(model, tokens[32 * batch : 32 * batch + 33], 4)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses


def recorded(source):
    return pytest.approx(json.loads((source.parent / "run.json").read_text())["losses"][3:], abs=1e-5)


@pytest.mark.parametrize(
    ("source", "assume"), [(LLAMA_RUN, LLAMA_FACTS), (GPT2_RUN, {"vocab_size": 101}), (SEED_RUN, None)]
)
def test_training_goes_on_as_in_infinitrain(tmp_path, source, assume):
    assert continued(source, source.parent / "tokens.bin", tmp_path, assume) == recorded(source)


@pytest.mark.parametrize("middle", ["hf-trainer", "megatron"])
@pytest.mark.parametrize(("source", "assume"), [(LLAMA_RUN, LLAMA_FACTS), (GPT2_RUN, {"vocab_size": 101})])
def test_training_goes_on_after_another_framework(tmp_path, source, assume, middle):
    facts = {"global_batch_size": 4, "max_position_embeddings": 16, **(assume or {})}
    ckpttool.convert(source, tmp_path / middle, to=middle, assume=facts, sync=False)
    ckpttool.reshard(tmp_path / middle, tmp_path / "back", to="infinitrain", dp=1, tp=2, pp=2, sync=False)
    assert continued(tmp_path / "back", source.parent / "tokens.bin", tmp_path) == recorded(source)


@pytest.mark.corpus
def test_every_real_run_goes_on_as_it_did(tmp_path):
    # With sequence parallelism each rank has its own norms, which no single model reproduces.
    cases = [case for case in sorted(corpus("infinitrain").iterdir()) if "_sp_" not in case.name]
    assert len(cases) > 20
    for case in cases:
        truth = json.loads((case / "truth.json").read_text())
        assume = {"vpp": truth["vpp"], **{key: truth["model"][key] for key in ("vocab_size", "n_head")}}
        assume |= LLAMA_FACTS if "llama" in case.name else {}
        source, tokens = case / "checkpoint" / STEP, case / "inputs/tokens.bin"
        losses = continued(source, tokens, tmp_path / case.name, assume, truth.get("lr_per_step"))
        assert losses == pytest.approx(truth["losses_resumed_steps_4_to_6"], abs=1e-5), case.name


@pytest.mark.parametrize("name", ["gpt2_v2.bin", "llama_int.bin", "llama_dual.bin"])
def test_a_model_file_has_llmcs_loss(tmp_path, name):
    probe = json.loads((FIXTURES / "llmc/losses.json").read_text())[name]
    model = exported(FIXTURES / "llmc" / name, tmp_path / "hf")
    assert loss_of(model, probe["tokens"], 1).item() == pytest.approx(probe["loss"], abs=2e-6)


@pytest.mark.corpus
def test_every_version_and_dialect_has_llmcs_loss(tmp_path):
    cases = [case for case in sorted(corpus("llmc").iterdir()) if "state" not in case.name]
    assert len(cases) > 7
    for case in cases:
        probe = json.loads((case / "truth.json").read_text())["probe"]
        model = exported(next((case / "checkpoint").iterdir()), tmp_path / case.name)
        assert loss_of(model, probe["tokens"], 1).item() == pytest.approx(probe["loss"], abs=2e-6), case.name


@pytest.mark.network
def test_the_real_gpt2_goes_round_every_framework(tmp_path):
    from huggingface_hub import snapshot_download

    source = snapshot_download("openai-community/gpt2", allow_patterns=["config.json", "model.safetensors"])
    run("convert", source, tmp_path / "gpt2.bin", "--to", "llmc", "--no-sync")
    assert words(tmp_path / "gpt2.bin")[:8] == (20240326, 3, 1024, 50257, 12, 12, 768, 50304)
    run("reshard", tmp_path / "gpt2.bin", tmp_path / "step", "--to", "infinitrain", "--tp", 2, "--pp", 2, "--no-sync")
    (tmp_path / "gpt2.bin").unlink()
    assert records(tmp_path / "step/rank_000003/model.ckpt")["module.lm_head.weight"][1] == (25152, 768)
    run("convert", tmp_path / "step", tmp_path / "megatron", "--to", "megatron", "--no-sync")
    shutil.rmtree(tmp_path / "step")
    run("convert", tmp_path / "megatron", tmp_path / "hf", "--to", "hf", "--no-sync")
    shutil.rmtree(tmp_path / "megatron")

    original, back = ckpttool.open(source), ckpttool.open(tmp_path / "hf")
    weights = {f"transformer.{name}": t for name, t in original.weights.items() if not name.endswith(".attn.bias")}
    assert back.weights.keys() == weights.keys()
    for name, tensor in weights.items():
        assert (back[name].shape, back[name].tobytes()) == (tensor.shape, tensor.tobytes()), name
    assert back.ties == {"lm_head.weight": "transformer.wte.weight"}
    for key in ("n_embd", "n_head", "n_layer", "n_positions", "vocab_size", "layer_norm_epsilon"):
        assert back.config[key] == original.config[key]
    assert back.config["activation_function"] in ("gelu_new", "gelu_pytorch_tanh")
    shutil.rmtree(tmp_path / "hf")
