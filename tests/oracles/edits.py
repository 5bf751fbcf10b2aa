"""Trainer, DeepSpeed and `dcp.load` resume from each edit, beside the same edit made by hand on the live run.

Run through `support.ranks`. Each function returns, by edit, the losses and rates of both.
"""

import copy
import os

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from deepspeed_runs import batch, deepspeed
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from transformers import LlamaForCausalLM, Trainer, TrainerCallback, TrainingArguments

import ckpttool
import ckpttool.operations.convert

SAVED_AT, END, VOCABULARY, PEAK = 3, 9, 37, 0.01
SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
EDITS = {
    "rate": {"set": {"learning_rate": 0.03}},
    "settings": {"set": {"weight_decay": 0.9, "betas": [0.5, 0.8], "eps": 1e-3}},
    "step": {"set": {"step": 6}},
    "untie": {"set": {"tie_word_embeddings": False}},
    "reset": {"reset_optimizer": True},
    "vocabulary": {"resize_vocab": 41},
    "layers": {"layers": "1,0,1"},
    "rope": {"set": {"rope_theta": 3.0}},
}
CONFIGS = {
    "untie": {"tie_word_embeddings": False},
    "vocabulary": {"vocab_size": 41},
    "layers": {"num_hidden_layers": 3},
    "rope": {"rope_theta": 3.0},
}


def model_for(edit=None):
    settings = {**SIZES, "vocab_size": VOCABULARY, "tie_word_embeddings": True, **CONFIGS.get(edit, {})}
    torch.manual_seed(bool(edit))
    return LlamaForCausalLM(transformers.LlamaConfig(**settings, use_cache=False, initializer_range=0.2))


def optimizer_for(model, edit=None, schedule="linear"):
    groups = [
        {"params": [p for p in model.parameters() if p.ndim > 1], "weight_decay": 0.1},
        {"params": [p for p in model.parameters() if p.ndim == 1], "weight_decay": 0.0},
    ]
    if edit == "settings":
        groups[0]["weight_decay"] = 0.9
    settings = {"betas": (0.5, 0.8), "eps": 1e-3} if edit == "settings" else {}
    optimizer = torch.optim.AdamW(groups, lr=0.03 if edit == "rate" else PEAK, **settings)
    if schedule == "cosine":
        return optimizer, torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 12, optimizer.defaults["lr"] / 10)
    return optimizer, transformers.get_linear_schedule_with_warmup(optimizer, 2, END)


def train(model, optimizer, scheduler, steps):
    seen = []
    for step in steps:
        rows = batch(step, VOCABULARY)
        loss = model(input_ids=rows, labels=rows).loss
        loss.backward()
        seen += [loss.item(), optimizer.param_groups[0]["lr"]]
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    return seen


def by_hand(edit, schedule="linear"):
    """Three updates in plain PyTorch, then the edit on the live tensors, then three more."""
    old = model_for()
    old_optimizer, scheduler = optimizer_for(old, schedule=schedule)
    train(old, old_optimizer, scheduler, range(SAVED_AT))
    model = model_for(edit)
    optimizer, scheduler = optimizer_for(model, edit, schedule)
    for name, parameter in model.named_parameters():
        parts = name.split(".")
        if edit == "layers" and parts[1] == "layers":
            parts[2] = "101"[int(parts[2])]
        source = old.get_parameter(".".join(parts))
        state = {"weight": source.detach().clone(), **copy.deepcopy(old_optimizer.state[source])}
        if parameter.shape != source.shape:
            new = {slot: state[slot].mean(0).expand(4, -1) for slot in ("weight", "exp_avg_sq")}
            new["exp_avg"] = torch.zeros_like(new["weight"])
            state |= {slot: torch.cat([state[slot], rows]) for slot, rows in new.items()}
        parameter.data.copy_(state.pop("weight"))
        optimizer.state[parameter] = {} if edit == "reset" else state
    start = 6 if edit == "step" else SAVED_AT
    for _ in range(start):
        scheduler.step()
    return train(model, optimizer, scheduler, range(start, start + 3))


def edited(source, edit, **more):
    """The output, which must validate."""
    destination = f"{source}-{edit}"
    if not dist.is_initialized() or dist.get_rank() == 0:
        ckpttool.convert(source, destination, sync=False, **{**EDITS[edit], **more})
        errors = [finding for finding in ckpttool.validate(destination).findings if finding.severity == "error"]
        assert not errors, (edit, errors)
    if dist.is_initialized():
        dist.barrier()
    return destination


def trainer_for(model, output, save_steps, callbacks=()):
    """A Trainer that takes the batches and the schedule of `by_hand`."""
    arguments = TrainingArguments(
        output,
        max_steps=END,
        warmup_steps=2,
        learning_rate=PEAK,
        weight_decay=0.1,
        max_grad_norm=0,
        save_steps=save_steps,
        logging_steps=1,
        per_device_train_batch_size=12,
        optim="adamw_torch",
        use_cpu=True,
        report_to=[],
        disable_tqdm=True,
        train_sampling_strategy="sequential",
    )
    rows = [{"input_ids": row, "labels": row} for step in range(END) for row in batch(step, VOCABULARY)]
    return Trainer(model, arguments, train_dataset=rows, callbacks=list(callbacks))


def logged(trainer, after):
    """The losses and rates of the three steps after this one."""
    logs = [entry for entry in trainer.state.log_history if "loss" in entry and entry["step"] > after][:3]
    return [entry[key] for entry in logs for key in ("loss", "learning_rate")]


def engine_for(model, stage, **schedule):
    optimizer, scheduler = optimizer_for(model, **schedule)
    config = {
        "zero_optimization": {"stage": stage},
        "train_micro_batch_size_per_gpu": 12 // dist.get_world_size(),
        "gradient_clipping": 0.0,
    }
    return deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)[0]


def engine_step(engine):
    """One update. Returns the mean loss of all ranks, and the rate."""
    rows = batch(engine.global_steps, VOCABULARY, dist.get_rank(), dist.get_world_size())
    loss = engine(input_ids=rows, labels=rows).loss
    engine.backward(loss)
    dist.all_reduce(total := loss.detach().clone())
    seen = [total.item() / dist.get_world_size(), engine.client_optimizer.param_groups[0]["lr"]]
    engine.step()
    return seen


def with_trainer(folder):
    class Stop(TrainerCallback):
        def __init__(self, step):
            self.step = step

        def on_step_end(self, args, state, control, **_):
            control.should_training_stop = state.global_step >= self.step

    def run(model, last, resume=None):
        output = folder if resume is None else f"{resume}-run"
        trainer = trainer_for(model, output, SAVED_AT, [Stop(last)])
        trainer.train(resume_from_checkpoint=resume)
        # What the resumed run saves must validate too.
        assert ckpttool.validate(f"{output}/checkpoint-{last}").ok
        return logged(trainer, after=last - 3)

    run(model_for(), SAVED_AT)
    results = {}
    for edit in EDITS:
        path = edited(f"{folder}/checkpoint-{SAVED_AT}", edit)
        model = LlamaForCausalLM(transformers.AutoConfig.from_pretrained(path))
        results[edit] = run(model, 9 if edit == "step" else 6, path), by_hand(edit)
    return results


def with_deepspeed(folder, stage):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

    def run(edit=None, load=None):
        engine = engine_for(model_for(edit), stage)
        if load:
            engine.load_checkpoint(load)
        assert engine.global_samples == 12 * engine.global_steps
        seen = [figure for _ in range(3) for figure in engine_step(engine)]
        if not load:
            engine.save_checkpoint(folder)
        return seen

    run()
    more = {"step": {"set": {"step": 6, "current_rate": PEAK * 3 / 7}}}
    config = model_for().config.to_dict()
    return {
        edit: (run(edit, edited(folder, edit, config=config, **more.get(edit, {}))), by_hand(edit))
        for edit in EDITS
        if edit != "rope"
    }


def with_dcp(folder):
    def run(edit=None, load=None):
        model = model_for(edit)
        optimizer, scheduler = optimizer_for(model, schedule="cosine")
        if not load:
            train(model, optimizer, scheduler, range(SAVED_AT))
        weights, state = get_state_dict(model, optimizer)
        tree = {"model": weights, "optimizer": state, "scheduler": scheduler.state_dict(), "step": SAVED_AT}
        if not load:
            return dcp.save(tree, checkpoint_id=folder)
        dcp.load(tree, checkpoint_id=load)
        set_state_dict(model, optimizer, model_state_dict=tree["model"], optim_state_dict=tree["optimizer"])
        scheduler.load_state_dict(tree["scheduler"])
        return train(model, optimizer, scheduler, range(tree["step"], tree["step"] + 3))

    os.makedirs(folder)
    run()
    config = model_for().config.to_dict()
    edits = (edit for edit in EDITS if edit != "rope")
    return {edit: (run(edit, edited(folder, edit, config=config)), by_hand(edit, "cosine")) for edit in edits}
