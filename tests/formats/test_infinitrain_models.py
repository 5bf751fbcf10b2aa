"""What InfiniTrain needs of a model: its vocabulary, its tied head and its built-in dimensions."""

import json

import pytest
from support import contents, run, writable_copy
from support.infinitrain import ACCUMULATION, SINGLE, TOKENS, reshard
from support.llmc import (
    GPT2_RUN,
    LLAMA_RUN,
    SEED_RUN,
    array,
    counters,
    edit,
    hf_gpt2,
    hf_llama,
    records,
    saved,
    with_adam,
    words,
    write_records,
)

import ckpttool
from ckpttool.adapter import dtypes, zeros

CUDA = ("--infinitrain-device", "cuda")


def test_padding_is_asked_about_and_recomputed_from_the_true_size(tmp_path):
    assert "vocab_size" in run("convert", GPT2_RUN, tmp_path / "hf", "--to", "hf", status=2).err
    assert "vocab_size" in reshard(GPT2_RUN, tmp_path / "one", "--tp", 1, status=2).err
    reshard(hf_gpt2(tmp_path / "model"), tmp_path / "tp2", "--to", "infinitrain", "--tp", 2)
    reshard(tmp_path / "tp2", tmp_path / "tp4", "--tp", 4)
    last = array(records(tmp_path / "tp4/rank_000003/model.ckpt")["lm_head.weight"])
    assert last.shape == (64, 16)
    assert last[:58].all()
    assert not last[58:].any()
    run("convert", tmp_path / "tp4", tmp_path / "hf", "--to", "hf")
    assert contents(ckpttool.open(tmp_path / "hf")) == contents(ckpttool.open(tmp_path / "model"))


def test_a_vocabulary_that_would_cut_tokens_is_refused(tmp_path):
    assert (
        "padding" in reshard(GPT2_RUN, tmp_path / "out", "--tp", 1, "--assume", "vocab_size=100", *CUDA, status=2).err
    )
    assert "64 rows" in run("inspect", LLAMA_RUN, "--assume", "vocab_size=60", status=2).err


def test_a_tie_stays_on_a_cpu_and_is_copied_apart_elsewhere(tmp_path):
    source = with_adam(hf_gpt2(tmp_path / "hf"))
    run("convert", source, tmp_path / "cpu", "--to", "infinitrain")
    result = run("convert", source, tmp_path / "gpu", "--to", "infinitrain", "--infinitrain-device", "cuda")
    assert "trains the two apart" in result.text
    cpu, gpu = (records(tmp_path / device / "optimizer.ckpt") for device in ("cpu", "gpu"))
    assert (cpu["adam.m.2"][1], gpu["adam.m.2"][1]) == ((16,), (16, 64))
    assert "adam.m.28" not in cpu
    assert gpu["adam.m.28"] == gpu["adam.m.0"]
    reshard(tmp_path / "cpu", tmp_path / "pp2", "--pp", 2)
    reshard(tmp_path / "pp2", tmp_path / "pp1", "--pp", 1, *ACCUMULATION)
    assert saved(tmp_path / "pp1") == saved(tmp_path / "cpu")


def test_without_moments_the_values_decide_the_tie(tmp_path):
    reshard(SEED_RUN, tmp_path / "step", "--infinitrain-mode", "pth")
    assert ckpttool.open(tmp_path / "step").config["tie_word_embeddings"] is True
    found = records(tmp_path / "step/model.pth")
    code, shape, body = found["lm_head.weight"]
    write_records(tmp_path / "step/model.pth", found | {"lm_head.weight": (code, shape, body[:-4] + bytes(4))})
    run("convert", tmp_path / "step", tmp_path / "hf", "--to", "hf")
    assert json.loads((tmp_path / "hf/config.json").read_text())["tie_word_embeddings"] is False
    assert "lm_head.weight" in ckpttool.open(tmp_path / "hf").weights


def test_bin_mode_does_not_drop_a_trained_head_silently(tmp_path):
    arguments = ("--tp", 1, *TOKENS, "--infinitrain-generation", "seed", "--infinitrain-mode", "bin")
    assert "lm_head.weight" in reshard(GPT2_RUN, tmp_path / "out", *arguments, status=2).err
    reshard(GPT2_RUN, tmp_path / "out", *arguments, "--allow-loss")
    assert words(tmp_path / "out/model.bin")[:8] == (20240326, 3, 16, 101, 2, 4, 16, 101)
    assert "trained apart" in run("validate", tmp_path / "out").text


def test_built_in_dimensions_are_kept_but_not_believed(tmp_path):
    step = writable_copy(GPT2_RUN, tmp_path / "step")
    for path in step.glob("*/trainer_state.json"):
        edit(path, '"n_embd": 16', '"n_embd": 768')
    assert "num_attention_heads" in run("convert", step, tmp_path / "hf", "--to", "hf", *TOKENS, status=2).err
    run("convert", step, tmp_path / "hf", "--to", "hf", *TOKENS, "--assume", "n_head=2")
    config = json.loads((tmp_path / "hf/config.json").read_text())
    assert (config["n_embd"], config["n_head"], config["activation_function"]) == (16, 2, "gelu_new")
    reshard(step, tmp_path / "out", "--tp", 1, *TOKENS, *CUDA)
    assert counters(tmp_path / "out")["n_embd"] == 768


def test_a_plain_llama_gets_what_a_resume_needs(tmp_path):
    source = hf_llama(tmp_path / "hf", tie_word_embeddings=True)
    result = run("convert", source, tmp_path / "out", "--to", "infinitrain", "--infinitrain-stock")
    assert "empty Adam moments" in result.text
    moments = records(tmp_path / "out/optimizer.ckpt")
    assert len(moments) == 2 * 17 + 1
    assert not any(any(body) for _, _, body in moments.values())
    assert counters(tmp_path / "out")["n_embd"] == 2048
    run("validate", tmp_path / "out", "--strict")
    run("convert", tmp_path / "out", tmp_path / "back", "--to", "hf")
    assert contents(ckpttool.open(tmp_path / "back")) == contents(ckpttool.open(source))
    original, back = (json.loads((folder / "config.json").read_text()) for folder in (source, tmp_path / "back"))
    assert original.items() <= back.items()


def test_a_head_that_trained_apart_needs_the_device_for_one_rank(tmp_path):
    arguments = (GPT2_RUN, tmp_path / "out", *SINGLE, *TOKENS)
    assert "--infinitrain-device cuda" in reshard(*arguments, status=2).err
    reshard(*arguments, "--infinitrain-device", "cpu", status=2)
    reshard(*arguments, "--infinitrain-device", "cuda")
    assert contents(ckpttool.open(tmp_path / "out")) == contents(ckpttool.open(GPT2_RUN, assume={"vocab_size": 101}))
    reshard(tmp_path / "out", tmp_path / "again", *SINGLE)
    reshard(*arguments, "--force", "--infinitrain-device", "cpu", "--allow-loss")
    assert ckpttool.open(tmp_path / "out").ties == {"lm_head.weight": "transformer.wte.weight"}


def test_a_head_without_moments_needs_the_device_only_if_it_differs(tmp_path):
    reshard(hf_gpt2(tmp_path / "hf"), tmp_path / "pp2", "--to", "infinitrain", "--pp", 2)
    source = ckpttool.open(tmp_path / "pp2", assume={"tie_word_embeddings": False})
    ckpttool.reshard(source, tmp_path / "equal", pp=1)
    source.weights["lm_head.weight"] = zeros(dtypes.FLOAT32, source["lm_head.weight"].shape)
    with pytest.raises(ckpttool.RefusedError, match="trained apart"):
        ckpttool.reshard(source, tmp_path / "other", pp=1)


@pytest.mark.parametrize(
    ("make", "layout", "edits", "recorded"),
    [
        (hf_llama, {}, "llama3/config.h must be edited to .original_vocab_size = 40:", (8, 2048)),
        (hf_gpt2, {}, "gpt2/config.h must be edited to .n_kv_head = 4:", (4, 768)),
        (hf_gpt2, {"tp": 2, "pp": 2}, ".n_kv_head = 4, .n_embd = 16, .original_vocab_size = 250:", (4, 16)),
    ],
)
def test_the_stock_example_is_told_which_constants_to_edit(tmp_path, make, layout, edits, recorded):
    source = make(tmp_path / "hf")
    report = ckpttool.reshard(source, tmp_path / "out", to="infinitrain", infinitrain_stock=True, **layout).report
    assert any(edits in entry.message for entry in report)
    state = counters(tmp_path / "out" / ("rank_000000" if layout else ""))
    assert (state["n_kv_head"], state["n_embd"]) == recorded


@pytest.mark.parametrize("target", ["infinitrain", "llmc"])
@pytest.mark.parametrize(
    ("make", "settings", "reason"),
    [
        (hf_gpt2, {"activation_function": "gelu"}, "activation_function"),
        (hf_gpt2, {"layer_norm_epsilon": 1e-6}, "layer_norm_epsilon"),
        (hf_llama, {"rope_scaling": {"rope_type": "linear", "factor": 2.0}}, "RoPE scaling"),
        (hf_llama, {"model_type": "mistral", "sliding_window": 8}, "sliding_window"),
    ],
)
def test_a_model_that_would_compute_differently_is_refused(tmp_path, target, make, settings, reason):
    assert reason in run("convert", make(tmp_path / "hf", **settings), tmp_path / "out", "--to", target, status=2).err
