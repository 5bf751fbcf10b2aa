"""A small Llama-named model trained under FSDP2, tensor parallelism or DDP, and saved and loaded by PyTorch itself."""

import hashlib
import os

import torch
import torch._dynamo
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed._shard.sharded_tensor import Shard, init_from_local_shards
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

WIDTH, KEYS, MLP, VOCABULARY = 8, 4, 14, 13


class Layer(nn.Module):
    def __init__(self):
        super().__init__()
        sizes = {"q_proj": WIDTH, "k_proj": KEYS, "v_proj": KEYS, "o_proj": WIDTH}
        self.self_attn = nn.ModuleDict({name: nn.Linear(WIDTH, rows, bias=False) for name, rows in sizes.items()})
        sizes = {"gate_proj": (WIDTH, MLP), "up_proj": (WIDTH, MLP), "down_proj": (MLP, WIDTH)}
        self.mlp = nn.ModuleDict({name: nn.Linear(*shape, bias=False) for name, shape in sizes.items()})
        self.input_layernorm, self.post_attention_layernorm = nn.RMSNorm(WIDTH), nn.RMSNorm(WIDTH)

    def forward(self, x):
        attention, mlp, y = self.self_attn, self.mlp, self.input_layernorm(x)
        x = x + attention.o_proj(attention.q_proj(y) * (attention.k_proj(y) * attention.v_proj(y)).repeat(1, 2))
        y = self.post_attention_layernorm(x)
        return x + mlp.down_proj(mlp.gate_proj(y).sigmoid() * mlp.up_proj(y))


class Model(nn.Module):
    def __init__(self, layers, tied):
        super().__init__()
        self.model = nn.Module()
        self.model.embed_tokens = nn.Embedding(VOCABULARY, WIDTH)
        self.model.layers = nn.ModuleList(Layer() for _ in range(layers))
        self.model.norm = nn.RMSNorm(WIDTH)
        self.lm_head = nn.Linear(WIDTH, VOCABULARY, bias=False)
        if tied:
            self.lm_head.weight = self.model.embed_tokens.weight

    def forward(self, tokens):
        x = self.model.embed_tokens(tokens)
        for layer in self.model.layers:
            x = layer(x)
        return self.lm_head(self.model.norm(x))


class Run:
    def __init__(self, seed, tp=1, replicas=1, ddp=False, tied=False, flat=False, layers=1, milestones=True):
        torch.manual_seed(seed)
        self.model, self.options = Model(layers, tied), StateDictOptions(flatten_optimizer_state_dict=flat)
        if ddp:
            self.model = nn.parallel.DistributedDataParallel(self.model)
        elif dist.is_initialized():
            self._shard(tp, replicas)
        parameters = list(self.model.parameters())
        groups = [
            {"params": [p for p in parameters if p.ndim > 1]},
            {"params": [p for p in parameters if p.ndim < 2], "weight_decay": 0.0},
        ]
        self.optimizer = torch.optim.AdamW(groups, lr=0.01 * (seed + 1), betas=(0.9, 0.95), foreach=False)
        if milestones:
            self.scheduler = torch.optim.lr_scheduler.MultiStepLR(self.optimizer, [2, 4], 0.5)
        else:
            self.scheduler = torch.optim.lr_scheduler.LambdaLR(self.optimizer, _Decay())
        self.step = 0

    def _shard(self, tp, replicas):
        world = dist.get_world_size()
        if replicas > 1:
            mesh = init_device_mesh("cpu", (replicas, world // replicas), mesh_dim_names=("replicate", "shard"))
        else:
            both = init_device_mesh("cpu", (world // tp, tp), mesh_dim_names=("dp", "tp"))
            mesh = both["dp"]
            for layer in self.model.model.layers if tp > 1 else ():
                plan = {"gate_proj": ColwiseParallel(), "up_proj": ColwiseParallel(), "down_proj": RowwiseParallel()}
                parallelize_module(layer.mlp, both["tp"], plan)
        fully_shard(self.model, mesh=mesh)

    def train(self, steps):
        """Every rank has the same batch, so the losses do not depend on the mesh."""
        losses = []
        for _ in range(steps):
            tokens = torch.randint(VOCABULARY, (33,), generator=torch.Generator().manual_seed(self.step))
            loss = nn.functional.cross_entropy(self.model(tokens[:-1]), tokens[1:])
            loss.backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
            self.scheduler.step()
            self.step += 1
            losses.append(loss.item())
        return losses

    def state(self, raw=False):
        if raw:
            model, optimizer = self.model.state_dict(), self.optimizer.state_dict()
        else:
            model, optimizer = get_state_dict(self.model, self.optimizer, options=self.options)
        return {"model": model, "optimizer": optimizer, "scheduler": self.scheduler.state_dict(), "step": self.step}

    def digests(self):
        """By ckpttool's flat keys."""
        found = {}
        for stored, parameter in self.model.named_parameters():
            name = stored.removeprefix("module.")
            found[f"model/{name}"] = parameter
            found |= {f"optim/{name}/{slot}": value for slot, value in self.optimizer.state[parameter].items()}
        whole = {key: t.full_tensor() if isinstance(t, DTensor) else t for key, t in found.items()}
        return {key: hashlib.sha1(t.detach().numpy().tobytes()).hexdigest()[:12] for key, t in whole.items()}

    def outcome(self):
        return {"step": self.step, "digests": self.digests(), "losses": self.train(3)}


class _Decay:
    """Like the partial functions of transformers, it has an empty state."""

    def __call__(self, step):
        return 1 / (1 + step)


def save(folder, how="dcp", **settings):
    """Train 3 steps and save. Returns the saved state's digests, and the next losses."""
    run, rank = Run(0, **settings), dist.get_rank() if dist.is_initialized() else 0
    run.train(3)
    if how in ("dcp", "raw", "rank-metadata"):
        dcp.save(run.state(raw=how == "raw"), checkpoint_id=folder, use_collectives=how != "rank-metadata")
        return run.outcome()
    os.makedirs(folder, exist_ok=True)
    torch.manual_seed(rank)
    if how == "one-file":
        torch.save(run.state(), f"{folder}/rank{rank}.pt")
    else:
        state, suffix = run.state(raw=True), f"world_size_{dist.get_world_size()}_rank_{rank}.pt"
        torch.save(state.pop("model"), f"{folder}/model_{suffix}")
        torch.save(state.pop("optimizer"), f"{folder}/optim_{suffix}")
        torch.save({**state, "rng": torch.get_rng_state()}, f"{folder}/extra_state_{suffix}")
    return run.outcome()


def load(folder, **settings):
    """Fill a differently initialised run with `dcp.load`."""
    run = Run(1, **settings)
    state = run.state()
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        run.model,
        run.optimizer,
        model_state_dict=state["model"],
        optim_state_dict=state["optimizer"],
        options=run.options,
    )
    run.scheduler.load_state_dict(state["scheduler"])
    run.step = state["step"]
    return run.outcome()


def load_file(file, **settings):
    """Resume in one process from a torch file, with no help from DCP."""
    run, state = Run(1, **settings), torch.load(file)
    run.model.load_state_dict(state["model"])
    run.optimizer.load_state_dict(state["optimizer"])
    run.scheduler.load_state_dict(state["scheduler"])
    run.step = state["step"]
    return run.outcome()


def save_sharded_tensors(folder):
    """What FSDP1's sharded state dict holds: rows 0 to 2 of arange(20) as [5, 4] on rank 0, and the rest on rank 1."""
    rank, whole = dist.get_rank(), torch.arange(20.0).reshape(5, 4)
    shard = Shard.from_tensor_and_offsets(whole[rank * 3 : rank * 3 + 3].clone(), [rank * 3, 0], rank)
    os.makedirs(folder, exist_ok=True)
    torch.save(
        {"fc.weight": init_from_local_shards([shard], 5, 4), "fc.bias": whole[0].clone()}, f"{folder}/rank{rank}.pt"
    )


def save_odd_tensors(folder):
    """Chunks of one shape and size whose strides differ, other dtypes, and an empty tensor."""
    values = torch.arange(120.0).reshape(2, 3, 4, 5)
    state = {
        "a.weight": values.clone(),
        "b.weight": (values + 1).contiguous(memory_format=torch.channels_last),
        "c.weight": values + 2,
        "d.weight": values.bfloat16(),
        "e.weight": values.to(torch.float8_e4m3fn),
        "mask": values > 7,
        "empty": torch.zeros(0, 3),
    }
    dcp.save({"model": state}, checkpoint_id=folder)
    return {name: tensor.contiguous().view(torch.uint8).numpy().tobytes().hex() for name, tensor in state.items()}
