"""Real DeepSpeed on a CPU: training, saving and resuming. Run through `support.ranks`."""

import json
import os
import sys
from pathlib import Path

os.environ.update(DS_ACCELERATOR="cpu", MASTER_PORT="29500", TORCHDYNAMO_DISABLE="1")

import deepspeed
import peft
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from deepspeed.checkpoint import ds_to_universal
from deepspeed.pipe import LayerSpec, PipelineModule, TiedLayerSpec
from deepspeed.runtime.utils import partition_balanced
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import save_file
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import GPT2LMHeadModel, LlamaForCausalLM, Trainer, TrainingArguments
from transformers.models.gpt2.modeling_gpt2 import GPT2Block

import ckpttool
from ckpttool.formats.deepspeed.native import FusedAdam

ROWS, TOKENS = 12, 8


def model_of(config):
    config = transformers.AutoConfig.for_model(**json.loads(Path(config).read_text()))
    config._attn_implementation, config.use_cache = "eager", False
    torch.manual_seed(0)
    return {"llama": LlamaForCausalLM, "gpt2": GPT2LMHeadModel}[config.model_type](config)


def batch(step, vocabulary, rank=0, ranks=1):
    row, token = torch.arange(ROWS)[:, None], torch.arange(TOKENS)
    return ((17 * step + 29 * row + 5 * token * token + 3 * token * row + 1) % vocabulary).chunk(ranks)[rank]


def optimizer_of(model, kind=torch.optim.AdamW):
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    groups = [
        {"params": [parameter for parameter in trained if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in trained if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    return kind(groups, lr=0.01, betas=(0.9, 0.95), eps=1e-8)


def scheduler_of(optimizer):
    return torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min((step + 1) / 2, 1) * (1 - step / 20))


class Embedding(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.wte = torch.nn.Embedding(config.vocab_size, config.n_embd)

    def forward(self, tokens):
        return self.wte(tokens)


class Positions(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.wpe = torch.nn.Embedding(config.n_positions, config.n_embd)

    def forward(self, hidden):
        return hidden + self.wpe.weight[: hidden.shape[1]]


class Block(GPT2Block):
    def forward(self, hidden):
        mask = torch.full((TOKENS, TOKENS), torch.finfo(hidden.dtype).min, dtype=hidden.dtype).triu(1)
        return super().forward(hidden, attention_mask=mask[None, None])


def pipeline_of(config, stages):
    def head(embedding, hidden):
        return hidden @ embedding.wte.weight.T

    def loss(logits, labels):
        return torch.nn.functional.cross_entropy(logits[:, :-1].float().flatten(0, 1), labels[:, 1:].flatten())

    layers = [
        TiedLayerSpec("embed", Embedding, config, tied_weight_attr=["wte.weight"]),
        LayerSpec(Positions, config),
        lambda hidden: hidden.contiguous(),
        *(LayerSpec(Block, config, layer_idx=layer) for layer in range(config.n_layer)),
        LayerSpec(torch.nn.LayerNorm, config.n_embd),
        TiedLayerSpec("embed", Embedding, config, forward_fn=head, tied_weight_attr=["wte.weight"]),
    ]
    return PipelineModule(layers, num_stages=stages, loss_fn=loss)


def train(config, settings, load=None, save=None, *, frozen=(), stages=0, fused=False, wrapped=False):
    """Load, or else train three steps; save; and return the next three losses with what the engine restored."""
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    model = model_of(config)
    vocabulary = model.config.vocab_size
    if stages:
        model = pipeline_of(model.config, stages)
    if frozen:
        model.register_buffer("seen", torch.zeros(3, dtype=torch.int64))
        for name in frozen:
            model.get_parameter(name).requires_grad_(False).add_(1 if load else 0)
    if wrapped:
        model.model.layers = torch.nn.ModuleList(map(checkpoint_wrapper, model.model.layers))
    ranks, steps = dist.get_world_size() // (stages or 1), 2 if stages else 1
    sizes = {"train_micro_batch_size_per_gpu": ROWS // ranks // steps, "gradient_accumulation_steps": steps}
    optimizer = optimizer_of(model, FusedAdam if fused else torch.optim.AdamW)
    engine, *_ = deepspeed.initialize(
        model=model, optimizer=optimizer, lr_scheduler=scheduler_of, config={**settings, **sizes}
    )

    def update():
        if stages:
            rows = batch(engine.global_steps, vocabulary, engine.grid.get_data_parallel_id(), ranks)
            return engine.train_batch(iter([(part, part) for part in rows.chunk(steps)])).item()
        rows = batch(engine.global_steps, vocabulary, dist.get_rank(), ranks)
        loss = engine(input_ids=rows, labels=rows).loss
        engine.backward(loss)
        engine.step()
        if frozen:
            model.seen += torch.arange(3)
        total = loss.detach().float()
        dist.all_reduce(total)
        return total.item() / ranks

    client = engine.load_checkpoint(load)[1] if load else {"consumed_samples": 36}
    if settings.get("checkpoint", {}).get("load_universal"):
        # At stage 3 the universal loader gives all buffers one step tensor, which torch then advances once for each.
        for state in optimizer.state.values():
            state["step"] = state["step"].clone()
    for _ in range(0 if load else 3):
        update()
    restored = {"samples": engine.global_samples, "client": client.get("consumed_samples")}
    if save:
        engine.save_checkpoint(save, client_state={"consumed_samples": restored["client"]})
    return {**restored, "losses": [update() for _ in range(3)]}


def train_plain(config, save=None, load=None):
    """The same run without DeepSpeed, saved as or resumed from a distributed checkpoint; the losses after step 3."""
    model = model_of(config)
    optimizer = optimizer_of(model)
    scheduler, losses = scheduler_of(optimizer), []

    def tree_at(step):
        weights, state = get_state_dict(model, optimizer)
        return {"model": weights, "optimizer": state, "scheduler": scheduler.state_dict(), "step": step}

    start = 0
    if load:
        dcp.load(tree := tree_at(0), checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=tree["model"], optim_state_dict=tree["optimizer"])
        scheduler.load_state_dict(tree["scheduler"])
        start = tree["step"]
    for step in range(start, 6):
        if step == 3 and save:
            dcp.save(tree_at(step), checkpoint_id=save)
        rows = batch(step, model.config.vocab_size)
        loss = model(input_ids=rows, labels=rows).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return {"losses": losses[-3:]}


def run_trainer(config, folder, settings=None, load=None, *, lora=False):
    """Six steps in the transformers Trainer, saving after the third; the losses of the last three."""
    model, ranks = model_of(config), dist.get_world_size()
    ranks //= (settings or {}).get("tensor_parallel", {}).get("autotp_size", 1)
    if lora:
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["q_proj", "v_proj"]))
    rows = [{"input_ids": row, "labels": row} for step in range(6) for row in batch(step, model.config.vocab_size)]
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        save_steps=3,
        logging_steps=1,
        warmup_steps=1,
        optim="adamw_torch",
        learning_rate=0.01,
        weight_decay=0.1,
        per_device_train_batch_size=ROWS // ranks,
        use_cpu=True,
        ddp_backend="gloo",
        deepspeed=settings,
        report_to=[],
        disable_tqdm=True,
        train_sampling_strategy="sequential",
    )
    trainer = Trainer(model, arguments, train_dataset=rows)
    trainer.train(resume_from_checkpoint=load)
    return {"losses": [entry["loss"] for entry in trainer.state.log_history if "loss" in entry][3:]}


def adapter_logits(config, folder):
    model = peft.PeftModel.from_pretrained(model_of(config), folder)
    return model(input_ids=batch(0, model.config.vocab_size)[:1]).logits.flatten().tolist()


def reshard(source, destination, arguments):
    ckpttool.reshard(source, destination, **arguments)


def zero_to_fp32(source, destination):
    weights = get_fp32_state_dict_from_zero_checkpoint(source)
    save_file({name: tensor.clone() for name, tensor in weights.items()}, destination)


def to_universal(source, destination):
    workers = ["--num_extract_workers", "1", "--num_merge_workers", "1"]
    sys.argv[1:] = ["--input_folder", source, "--output_folder", destination, *workers]
    ds_to_universal.main(ds_to_universal.parse_arguments())


def boundaries(cases):
    return [[int(n) for n in partition_balanced(sizes, stages)] for sizes, stages in cases]


def scores(folder, rows):
    model, loading = transformers.AutoModelForSequenceClassification.from_pretrained(folder, output_loading_info=True)
    found = [model(input_ids=torch.tensor([row])).logits.item() for row in rows]
    return {"scores": found, "unmatched": [*loading["missing_keys"], *loading["unexpected_keys"]]}
