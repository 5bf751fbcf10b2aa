"""Trains as verl's FSDP engine does, on forked CPU ranks.

With verl on the path its own checkpoint manager saves and loads; otherwise the same plain torch calls do.

    python verl_runs.py OUT CASE...     resumes each case at other world sizes, and prints the losses as JSON
    python verl_runs.py OUT --fixture   saves a step with an FSDP1 actor and an FSDP2 critic
"""

import contextlib
import functools
import importlib.util
import json
import os
import random
import sys
import tempfile
import types
from pathlib import Path
from unittest.mock import MagicMock

sys.modules["deepspeed"] = None

import numpy  # noqa: E402
import torch  # noqa: E402
import torch.distributed as dist  # noqa: E402
from peft import LoraConfig, get_peft_model  # noqa: E402
from torch.distributed.device_mesh import init_device_mesh  # noqa: E402
from torch.distributed.fsdp import FullyShardedDataParallel as Fsdp1  # noqa: E402
from torch.distributed.fsdp import ShardingStrategy, StateDictType, fully_shard  # noqa: E402
from torch.distributed.fsdp.wrap import lambda_auto_wrap_policy  # noqa: E402
from transformers import Qwen2Config, Qwen2ForCausalLM, Qwen2ForTokenClassification  # noqa: E402

import ckpttool  # noqa: E402

CASES = {
    # FSDP version, LoRA, then the world size and fsdp_size of the first run and of each resume.
    "fsdp1": (1, False, (2, -1), (3, -1)),
    "fsdp2": (2, False, (2, -1), (3, -1)),
    "fsdp1-lora": (1, True, (3, -1), (2, -1), (1, -1)),
    "fsdp2-lora": (2, True, (2, -1), (3, -1), (1, -1)),
    "hsdp1": (1, False, (4, 2), (3, -1), (6, 3)),
    "hsdp2": (2, False, (4, 2), (3, -1), (6, 2)),
    "to-hsdp2": (2, False, (2, -1), (4, 2)),
}
ROWS = (torch.arange(12 * 6).reshape(12, 6) * 7 + torch.arange(12)[:, None] ** 2) % 13


class PlainManager:
    def __init__(self, model, optimizer, scheduler):
        self.model, self.optimizer, self.scheduler = model, optimizer, scheduler

    def _file(self, folder, kind):
        return f"{folder}/{kind}_world_size_{dist.get_world_size()}_rank_{dist.get_rank()}.pt"

    def _sharded(self):
        if isinstance(self.model, Fsdp1):
            return Fsdp1.state_dict_type(self.model, StateDictType.SHARDED_STATE_DICT)
        return contextlib.nullcontext()

    def save_checkpoint(self, folder):
        os.makedirs(folder, exist_ok=True)
        rng = {"cpu": torch.get_rng_state(), "numpy": numpy.random.get_state(), "random": random.getstate()}
        with self._sharded():
            torch.save(self.model.state_dict(), self._file(folder, "model"))
        torch.save(self.optimizer.state_dict(), self._file(folder, "optim"))
        torch.save({"lr_scheduler": self.scheduler.state_dict(), "rng": rng}, self._file(folder, "extra_state"))
        if dist.get_rank() == 0:
            self.model.config.save_pretrained(f"{folder}/huggingface")
            settings = {"FSDP_version": 1 if isinstance(self.model, Fsdp1) else 2, "world_size": dist.get_world_size()}
            Path(folder, "fsdp_config.json").write_text(json.dumps(settings))

    def load_checkpoint(self, folder):
        def load(kind):
            return torch.load(self._file(folder, kind), weights_only=False)

        with self._sharded():
            self.model.load_state_dict(load("model"))
        self.optimizer.load_state_dict(load("optim"))
        extra = load("extra_state")
        self.scheduler.load_state_dict(extra["lr_scheduler"])
        torch.set_rng_state(extra["rng"]["cpu"])
        numpy.random.set_state(extra["rng"]["numpy"])
        random.setstate(extra["rng"]["random"])


def find_manager():
    if not (spec := importlib.util.find_spec("verl")):
        return PlainManager
    # The package's own __init__ needs Ray and more, which the manager does not.
    sys.modules["verl"] = package = types.ModuleType("verl")
    package.__path__ = spec.submodule_search_locations
    for name in (
        "ray",
        "tensordict",
        "tensordict.tensorclass",
        "codetiming",
        "hydra",
        "verl.protocol",
        "verl.workers.engine",
        "verl.single_controller",
    ):
        sys.modules[name] = MagicMock()
    from verl.utils.checkpoint.fsdp_checkpoint_manager import FSDPCheckpointManager

    return FSDPCheckpointManager


def build(version, lora, mesh, is_critic):
    kind = Qwen2ForTokenClassification if is_critic else Qwen2ForCausalLM
    sizes = {"hidden_size": 8, "intermediate_size": 10, "num_attention_heads": 2, "num_key_value_heads": 1}
    config = Qwen2Config(vocab_size=13, num_hidden_layers=1 if is_critic else 2, tie_word_embeddings=True, **sizes)
    config.update(
        {"architectures": [kind.__name__], **({"num_labels": 1, "classifier_dropout": 0.0} if is_critic else {})}
    )
    model = kind(config)
    units = list(model.model.layers)
    if lora:
        model = get_peft_model(model, LoraConfig(r=2, lora_alpha=4, target_modules=["q_proj", "v_proj"]))
    if version == 2:
        for module in [*units, model]:
            fully_shard(module, mesh=mesh)
        return model
    units += [module for name, module in model.named_modules() if name.endswith(("A.default", "B.default"))]
    return Fsdp1(
        model,
        auto_wrap_policy=functools.partial(lambda_auto_wrap_policy, lambda_fn=units.__contains__),
        sharding_strategy=ShardingStrategy.HYBRID_SHARD if mesh.ndim == 2 else ShardingStrategy.FULL_SHARD,
        device_mesh=mesh,
        device_id=torch.device("cpu"),
    )


def _rank(rank, scratch, step, versions, lora, world, size, resume):
    dist.init_process_group("gloo", init_method=f"file://{scratch}/store", rank=rank, world_size=world)
    shape = (world,) if size < 0 else (world // size, size)
    mesh, losses = init_device_mesh("cpu", shape, mesh_dim_names=("ddp", "fsdp")[-len(shape) :]), []
    for role, version in versions.items():
        torch.manual_seed(int(resume))
        model = build(version, lora, mesh, role == "critic")
        optimizer = torch.optim.AdamW(model.parameters(), 0.03)
        scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda done: 1 / (1 + done))
        manager = MANAGER(model, optimizer, scheduler)
        if resume:
            manager.load_checkpoint(f"{step}/{role}")
        for number in range(2 if resume else 0, 5):
            # Two mini-batches make a step.
            for rows in (ROWS[rank::world], ROWS.flip(1)[rank::world]):
                loss = model(rows, labels=rows).loss if role == "actor" else (model(rows).logits - 1).square().mean()
                loss.backward()
                optimizer.step()
                optimizer.zero_grad()
            scheduler.step()
            dist.all_reduce(total := loss.detach())
            losses += [total.item() / world] if number > 1 else []
            if number == 1:
                manager.save_checkpoint(f"{step}/{role}")
    Path(scratch, f"losses{rank}").write_text(json.dumps(losses))
    dist.barrier()
    os._exit(0)


def train(run, versions, lora, world, size, resume=False):
    step = Path(run, "global_step_2")
    with tempfile.TemporaryDirectory() as scratch:
        arguments = (scratch, step, versions, lora, world, size, resume)
        torch.multiprocessing.start_processes(_rank, arguments, world, start_method="fork")
        if not resume:
            torch.save({"_num_yielded": 2}, step / "data.pt")
            Path(run, "latest_checkpointed_iteration.txt").write_text("2")
        return json.loads(Path(scratch, "losses0").read_text())


if __name__ == "__main__":
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    MANAGER, out, results = find_manager(), Path(sys.argv[1]), {}
    for case in sys.argv[2:]:
        if case == "--fixture":
            train(out, {"actor": 1, "critic": 2}, False, 2, -1)
            continue
        version, lora, first, *others = CASES[case]
        versions = {"actor": version, "critic": version}
        results[case] = [train(out / case, versions, lora, *first)]
        for world, size in others:
            ckpttool.reshard(out / case, out / f"{case}-{world}", dp=world, fsdp_size=size, sync=False)
            results[case].append(train(out / f"{case}-{world}", versions, lora, world, size, resume=True))
    print(json.dumps(results))
