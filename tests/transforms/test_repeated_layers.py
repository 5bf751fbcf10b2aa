"""Repeated layers can give two ranks the same data, which must not pass for a rank's file copied over another's."""

import shutil
import zipfile

from support import contents, run, synthetic
from support.torch_files import load_tree, save_tree

import ckpttool


def test_zero_ranks_that_hold_copies_of_one_layer(tmp_path):
    source = synthetic.llama(width=16, layers=1, with_optimizer=True)
    for name in [name for name in source.weights if ".layers." not in name]:
        del source.weights[name], source.optimizers[0].state[name]
        source.optimizers[0].groups[0].params.remove(name)
    out, source.config["num_hidden_layers"] = tmp_path / "out", 1
    ckpttool.reshard(source, out, to="deepspeed", layers=[0, 0], dp=2, zero=2, sync=False)
    first, second = sorted(out.glob("*/zero_pp_rank_*"))
    sums = [[m.CRC for m in zipfile.ZipFile(path).infolist() if "/data/" in m.filename] for path in (first, second)]
    assert sums[0] == sums[1]
    back = contents(ckpttool.open(out))
    for key, value in contents(source).items():
        assert back[key] == back[key.replace(".layers.0.", ".layers.1.")] == value
    save_tree(load_tree(first), second)
    assert "[rank-duplicate]" in run("validate", out, status=1).text


def test_infinitrain_stages_that_hold_copies_of_one_layer(tmp_path):
    source, out = synthetic.llama(width=16, layers=1, with_optimizer=True), tmp_path / "out"
    source.config |= {"num_hidden_layers": 1, "num_attention_heads": 4, "num_key_value_heads": 2}
    for name in ("model.embed_tokens.weight", "lm_head.weight"):
        source.weights[name] = source.weights[name].narrow(0, 0, 100)
        source.optimizers[0].state[name] = {k: v.narrow(0, 0, 100) for k, v in source.optimizers[0].state[name].items()}
    source.config["vocab_size"] = 100
    ckpttool.reshard(source, out, to="infinitrain", layers=[0] * 4, tp=2, pp=4, sync=False)
    run("validate", out)
    shutil.copytree(out / "rank_000002", out / "rank_000003", dirs_exist_ok=True)
    assert "[rank-duplicate]" in run("validate", out, status=1).text
