"""Real DeepSpeed with AutoTP, MoE layers and AutoEP, on a CPU. Run through `support.ranks`."""

import deepspeed
import deepspeed_runs
import torch
import torch.distributed as dist
import transformers
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed_runs import ROWS, batch, scheduler_of

import ckpttool

VOCABULARY = 42


class Routed(torch.nn.Module):
    """Routing draws no random numbers and drops no tokens, so that the loss does not depend on the layout."""

    def __init__(self, ep):
        super().__init__()
        self.embed = torch.nn.Embedding(VOCABULARY, 4)
        expert = torch.nn.Sequential(torch.nn.Linear(4, 5), torch.nn.Tanh(), torch.nn.Linear(5, 4, bias=False))
        routing = {"ep_size": ep, "capacity_factor": 4.0, "use_rts": False}
        self.blocks = torch.nn.ModuleList(MoE(4, expert, 4, **routing) for _ in range(2))
        self.head = torch.nn.Linear(4, VOCABULARY)
        torch.manual_seed(1 + dist.get_rank() % ep)
        for name, parameter in self.named_parameters():
            if "experts" in name:
                torch.nn.init.normal_(parameter, std=0.5)

    def forward(self, input_ids, labels):
        hidden = self.embed(input_ids)
        for block in self.blocks:
            hidden = hidden + block(hidden)[0]
        logits = self.head(hidden)[:, :-1].flatten(0, 1).float()
        return {"loss": torch.nn.functional.cross_entropy(logits, labels[:, 1:].flatten())}


def model_of(config):
    config = transformers.AutoConfig.for_model(**config)
    config._attn_implementation, config.use_cache = "eager", False
    return transformers.AutoModelForCausalLM.from_config(config)


def train(config, settings, load=None, save=None, *, tp=1, ep=0):
    """Load, or else train three steps; save; return the next three losses. With no config the model is `Routed`."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    torch.manual_seed(0)
    model, ranks = model_of(config) if config else Routed(ep), dist.get_world_size() // tp
    groups = [{"params": list(model.parameters()), "name": "dense"}]
    settings = {**settings, "train_micro_batch_size_per_gpu": ROWS // ranks, "zero_allow_untested_optimizer": True}
    if tp > 1:
        settings["tensor_parallel"] = {"autotp_size": tp}
    if ep and config:
        preset = {"preset_model": config["model_type"], "use_grouped_mm": False}
        settings["expert_parallel"] = {"enabled": True, "autoep_size": ep, **preset}
    elif ep:
        groups = split_params_into_different_moe_groups_for_optimizer(groups)
    if ep and config and settings["zero_optimization"]["stage"]:
        settings["optimizer"] = {"type": "AdamW", "params": {"lr": 0.01, "torch_adam": True}}
        optimizer = None
    else:
        optimizer = torch.optim.AdamW(groups, lr=0.01)
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler_of, config=settings)

    def update():
        rows = batch(engine.global_steps, VOCABULARY, dist.get_rank() // tp, ranks)
        loss = engine(input_ids=rows, labels=rows)["loss"]
        engine.backward(loss)
        engine.step()
        total = loss.detach().float()
        dist.all_reduce(total)
        return total.item() / dist.get_world_size()

    if load:
        engine.load_checkpoint(load)
    for _ in range(0 if load else 3):
        update()
    if save:
        engine.save_checkpoint(save)
    return [update() for _ in range(3)]


def exported_loss(source, folder, config):
    """The loss of step 4 in transformers alone."""
    ckpttool.convert(source, folder, to="hf", config=model_of(config).config.to_dict())
    eager = {"experts_implementation": "eager"}
    model, loading = transformers.AutoModelForCausalLM.from_pretrained(folder, output_loading_info=True, **eager)
    assert not any(loading.values()), loading
    rows = batch(3, VOCABULARY)
    return model(input_ids=rows, labels=rows).loss.item()


reshard, run_trainer = deepspeed_runs.reshard, deepspeed_runs.run_trainer
