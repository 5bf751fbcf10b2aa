"""What a message tells the user to type exists, and works when typed."""

import ast
import json
import re
import shlex
from functools import cache
from itertools import count

import click
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from support import FIXTURES, ROOT, run, synthetic, writable_copy
from support.samples import SAMPLES

import ckpttool
from ckpttool import registry
from ckpttool.adapter import from_numpy
from ckpttool.cli import cli

FLAG = r"(?<![\w-])--[a-z][\w-]*"
OF_OTHER_PROGRAMS = {
    "formats/dcp": "--checkpoint",
    "formats/gguf": "--allow-requantize",
    "formats/infinitrain": "--batch_size --total_batch_size --llmc_filepath --checkpoint_format",
    "formats/lbann": "--trainer_grid_height",
    "formats/megatron": "--ckpt-format --no-load-optim --no-load-rng --use-checkpoint-opt_param-scheduler "
    "--override-opt_param-scheduler --weight-decay --vocab-file --use-precision-aware-optimizer --use-legacy-models "
    "--expert-tensor-parallel-size --dist-ckpt-optim-fully-reshardable "
    "--decoder-first-pipeline-num-layers --decoder-last-pipeline-num-layers",
    "formats/torchtitan": "--checkpoint",
}
FACTS = {"learning_rate": 0.01, "weight_decay": 0, "momentum": 0.9, "adam_beta1": 0.9, "adam_beta2": 0.999}
FACTS |= {"adam_epsilon": 1e-8, "step": 3, "global_batch_size": 12}
FACTS |= {"rope_theta": 1e4, "rms_norm_eps": 1e-5, "max_position_embeddings": 16}
"""What a user would fill in."""
LLAMA = FIXTURES / "hf/llama"
_numbers = count()


@cache
def options(command=None):
    """Whether each flag takes a value: those of one command, or of all."""
    context = click.Context(cli, **cli.context_settings)
    commands = [cli.get_command(context, name) for name in ([command] if command else cli.list_commands(context))]
    parameters = [p for each in (cli, *commands) for p in each.get_params(context) if isinstance(p, click.Option)]
    return {flag: not p.is_flag for p in parameters for flag in (*p.opts, *p.secondary_opts)}


def messages():
    """Each string of the source but docstrings, with {} for what is filled in."""

    def strings(node):
        if isinstance(node, ast.JoinedStr):
            yield "".join(part.value if isinstance(part, ast.Constant) else "{}" for part in node.values)
            for part in node.values:
                yield from strings(part.value) if isinstance(part, ast.FormattedValue) else ()
        elif isinstance(node, ast.Constant):
            yield from [node.value] * isinstance(node.value, str)
        elif not (isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)):
            for child in ast.iter_child_nodes(node):
                yield from strings(child)

    for path in sorted([*ROOT.glob("ckpttool/**/*.py"), *ROOT.glob("formats/**/*.py")]):
        if re.search("--[a-z]|`ckpttool ", text := path.read_text()) and path.parent.name != "pages":
            yield from ((path.relative_to(ROOT), message) for message in strings(ast.parse(text)))


def test_every_flag_and_command_in_a_message_exists():
    wrong, seen = [], 0
    for path, message in messages():
        allowed = {*options(), *OF_OTHER_PROGRAMS.get(str(path.parent), "").split()}
        flags = re.findall(FLAG + r"(?![\w{-])", message)
        wrong += [(str(path), flag) for flag in flags if flag not in allowed]
        wrong += [
            (str(path), name) for name in re.findall(r"--to (?!with )([a-z0-9-]+)", message) if not is_format(name)
        ]
        for command, rest in re.findall(r"`ckpttool (\w+)([^`]*)`", message):
            known = options(command) if command in cli.list_commands(None) else None
            if known is None or set(re.findall(FLAG, rest)) - set(known):
                wrong.append((str(path), command + rest))
        seen += len(flags)
    assert wrong == []
    assert seen > 300


def is_format(name):
    return name in registry.formats() and registry.get(name).can_write


def commands_in(text, source, folder, **values):
    """The whole commands of a remedy, with their placeholders filled in."""
    for command in re.findall(r"`ckpttool (\w+ [^`]+)`", text):
        out = folder / f"out{next(_numbers)}{source.suffix if source.is_file() else ''}"
        filled = {"SRC": source, "RUN": source, "DST": out, "OUT": out, **values}
        words = shlex.split(command)
        yield [filled.get(word, word) for word in words], out if {"DST", "OUT"} & set(words) else source


def ways_out(text, flags, values):
    """The flags of a request, as changed by each alternative in a remedy. Flags in a row go together."""
    text = re.sub("`[^`]*`", "", text)
    for flag in re.findall(f"Leave out ({FLAG})", text):
        at = flags.index(flag)
        yield flags[:at] + flags[at + 1 + options()[flag] :]
    words, way = [*re.findall(r"'--?[^']*'|'\w+=[^']*'|\S+", re.sub(f"Leave out {FLAG}", "", text)), "", ""], []
    while len(words) > 1:
        word = words.pop(0).rstrip(".,;")
        if word not in options():
            yield from [flags + way] * bool(way)
            way = []
        elif not options()[word]:
            way.append(word)
        elif word in values:
            way += [word, values[word]] * (values[word] is not None)
        else:
            key, equals, value = words.pop(0).rstrip(".,;").strip("'").partition("=")
            way += [word, f"{key}={values[key]}" if value.isupper() else key + equals + value]


def require_way_out(command, source, out, flags, values, depth=0):
    """Every alternative in the refusal lifts it, and so on until the write succeeds."""
    result = attempt(command, source, out.with_name(f"{next(_numbers)}{out.name}"), *flags)
    assert result.status or depth
    if result.status:
        problem, remedy = re.split(r"\. (?=[A-Z-])", result.err.splitlines()[-1], maxsplit=1)
        ways = list(ways_out(remedy, flags, FACTS | values))
        assert ways, result.err
        assert depth < 5, (flags, result.err)
        for way in ways:
            assert problem not in require_way_out(command, source, out, way, values, depth + 1).err
        for other, _ in commands_in(remedy, source, out.parent):
            run(*other)
    return result


def attempt(*arguments):
    return run(*arguments, "--no-sync", status=None)


def require_resolved(code, source, folder, **values):
    """Run each command in the finding's remedy, and validate what it wrote."""
    found = [f for f in ckpttool.validate(source).findings if f.code == code]
    commands = list(commands_in(found[0].remedy, source, folder, **values))
    assert commands, found[0].remedy
    for command, out in commands:
        run(*command)
        after = ckpttool.validate(out)
        assert after.ok, after.findings
        assert code not in {finding.code for finding in after.findings}


@pytest.mark.parametrize("sample", SAMPLES, ids=str)
@pytest.mark.parametrize("expect", [None, "dp=4", "dtype=fp16", "optimizer=none", "format=torch"])
def test_the_commands_in_findings(tmp_path, sample, expect):
    asked = dict([expect.split("=")]) if expect else {}
    for finding in ckpttool.validate(sample.path, expect=asked, quick=True).findings:
        for command, out in commands_in(finding.remedy or "", sample.path, tmp_path, N=4):
            # A command may ask for facts about the run.
            if (result := attempt(*command)).status and "--assume" in result.err:
                (way,) = ways_out(result.err, [], FACTS)
                result = attempt(*command, *way)
            assert not result.status, (command, result.err)
            after = ckpttool.validate(out, expect=asked, quick=True)
            assert finding.code not in {finding.code for finding in after.findings}, (command, after.findings)


def edited_llama(folder, change):
    model = writable_copy(LLAMA, folder / "model")
    (file,) = model.glob("*.safetensors")
    weights, config = load_file(file), json.loads((model / "config.json").read_text())
    save_file(change(weights, config, model) or weights, file, {"format": "pt"})
    (model / "config.json").write_text(json.dumps(config))
    return model


def wrapped(weights, config, model):
    return {f"module.{name}": value for name, value in weights.items()}


def falsely_tied(weights, config, model):
    weights["lm_head.weight"] = weights["model.embed_tokens.weight"] + 1
    config["tie_word_embeddings"] = True


def wrapper_class(weights, config, model):
    config["architectures"] = ["FSDPLlamaForCausalLM"]


def more_tokens(weights, config, model):
    vocabulary = {f"t{number}": number for number in range(500)}
    (model / "tokenizer.json").write_text(json.dumps({"model": {"type": "WordLevel", "vocab": vocabulary}}))


@pytest.mark.parametrize(
    ("code", "change"),
    [
        ("wrapper-prefix", wrapped),
        ("tie-broken", falsely_tied),
        ("wrapper-class", wrapper_class),
        ("tokenizer-too-large", more_tokens),
    ],
)
def test_a_damaged_model(tmp_path, code, change):
    require_resolved(code, edited_llama(tmp_path, change), tmp_path, N=500)


@pytest.mark.parametrize(
    ("code", "slot", "change"),
    [
        ("adam-bound", "exp_avg_sq", lambda values: values * 1e-6),
        ("negative-moment", "exp_avg_sq", np.negative),
    ],
)
def test_a_damaged_optimizer(tmp_path, code, slot, change):
    checkpoint = synthetic.llama(width=16, layers=1, with_optimizer=True)
    slots = checkpoint.optimizers[0].state["lm_head.weight"]
    slots[slot] = from_numpy(change(np.frombuffer(slots[slot].tobytes(), np.float32).reshape(slots[slot].shape)))
    ckpttool.convert(checkpoint, tmp_path / "run.pt", sync=False)
    require_resolved(code, tmp_path / "run.pt", tmp_path)


def test_weights_that_lbann_cannot_train_on_from(tmp_path):
    require_resolved("lbann-cannot-train", FIXTURES / "lbann/distributed_4r_adagrad_sharded_emptyblocks", tmp_path)


def test_an_optimizer_that_dcp_stores_by_index(tmp_path):
    source = synthetic.written(tmp_path / "run.pt", width=16, layers=1, with_optimizer=True)
    run("convert", source, tmp_path / "dcp", "--to", "dcp", "--optimizer-keys", "indices")
    require_resolved("dcp-raw-optimizer", tmp_path / "dcp", tmp_path)


def test_a_file_added_after_sealing(tmp_path):
    model = writable_copy(LLAMA, tmp_path / "model")
    run("seal", model)
    (model / "notes.txt").write_text("later")
    require_resolved("unsealed-file", model, tmp_path)


@pytest.mark.parametrize(
    ("source", "request_", "values"),
    [
        ("llmc/gpt2_dp2_zero1", "convert out.pt", {}),
        ("llmc/gpt2_dp2_zero1", "reshard out --dp 3", {"--dp": 4}),
        ("orbax/run", "convert out.pt", {}),
        ("keras/adam.weights.h5", "convert out.pt", {}),
        ("torch/llama.pth", "convert out --to hf", {"num_attention_heads": 4, "--config": None}),
        ("dcp/fsdp2-tied", "convert out --to hf", {"--config": None}),
        ("infinitrain/llama_dp2_tp2_pp2", "convert out --to hf", {"--config": None}),
        ("infinitrain/gpt2_tp2_adam", "convert out --to hf", {"vocab_size": 101, "--config": None}),
        ("deepspeed/moe_zero2_ep2/checkpoint", "reshard out --dp 3", {}),
        ("deepspeed/chat_reward_llama/checkpoint", "convert out --to hf", {}),
        ("deepspeed/zero3_llama_fp32_dp2/checkpoint", "reshard out --ep 2", {}),
        ("bigdl/local_mlp_sgd_v013", "convert out --to hf", {}),
        ("lbann/distributed_2r_adam", "convert out --set adam_beta2=0.5", {}),
        ("hf-trainer/llama-ddp2/checkpoint-5", "convert out.safetensors --set learning_rate=0.1", {}),
        ("hf/llama", "reshard out --to deepspeed --zero 3 --dp 2", {}),
        ("torch/zoo.pt", "convert out.safetensors", {"--exclude": "c128"}),
        ("quantized/awq", "convert out.gguf", {"--config": None}),
    ],
)
def test_each_flag_in_a_refusal_lifts_it(tmp_path, source, request_, values):
    command, name, *flags = request_.split()
    require_way_out(command, FIXTURES / source, tmp_path / name, flags, values)


def other_head(weights, config, model):
    weights["score.weight"] = weights["model.embed_tokens.weight"][:2].copy()
    config["architectures"] = ["LlamaForQuestionAnswering"]


def two_rope_thetas(weights, config, model):
    config |= {"rope_theta": 100.0, "rope_parameters": {"rope_type": "default", "rope_theta": 200.0}}


@pytest.mark.parametrize(("change", "value"), [(other_head, "architectures="), (two_rope_thetas, "rope_theta=")])
def test_a_wrong_config_is_corrected_with_set(tmp_path, change, value):
    model = edited_llama(tmp_path, change)
    refusal = require_way_out("convert", model, tmp_path / "out", ["--to", "hf"], {"rope_theta": 200.0})
    assert re.search(f"--set '?{value}", refusal.err)


def test_a_fact_that_equals_the_default_is_of_use_beside_allow_loss(tmp_path):
    flags = ["--to", "hf", "--assume", "rope_theta=500000", "--allow-loss"]
    report = run("convert", FIXTURES / "infinitrain/llama_dp2_tp2_pp2", tmp_path / "out", *flags).out
    assert "lost: the files do not record rms_norm_eps," in report
