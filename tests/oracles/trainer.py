"""The real Trainer on tiny models: training, saving and resuming. Run through `support.ranks`."""

import json
import random
from pathlib import Path

import numpy as np
import peft
import torch
import transformers
from transformers import AutoConfig, AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments

import ckpttool
import ckpttool.formats.hf_trainer.reading
import ckpttool.formats.hf_trainer.writing
import ckpttool.operations.convert
from ckpttool.formats.hf_trainer.native import allow_fsdp_on_cpu

STEPS, SAVED_AT = 7, 3
VOCABULARY = 53
_SIZES = {"vocab_size": VOCABULARY, "hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
_GATED = {**_SIZES, "intermediate_size": 24, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
CONFIGS = {
    "llama": {**_GATED, "tie_word_embeddings": True},
    "gpt2": {**_SIZES, "n_positions": 12, "bos_token_id": 1, "eos_token_id": 2},
    "gpt_neox": {**_SIZES, "intermediate_size": 24},
    "mixtral": {**_GATED, "num_local_experts": 3},
}
ROWS = [[3 + (7 * i + j * (1 + i % 5) + j * j * (i % 3)) % (VOCABULARY - 3) for j in range(10)] for i in range(60)]

# Each forked rank would spend a second on importing these.
for _name in ("LlamaForCausalLM", "GPT2LMHeadModel", "GPTNeoXForCausalLM", "MixtralForCausalLM"):
    getattr(transformers, _name)


class _SaveAsScript(TrainerCallback):
    def on_save(self, args, state, control, model, optimizer, **_):
        whole = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": state.global_step}
        torch.save(whole, Path(args.output_dir, f"script-{state.global_step}.pt"))


def train(folder, family, *, resume=None, rows=3, fsdp=None, lora=False, frozen=(), one_group=False):
    """The loss of each step that this call trained. A resumed run starts from other weights and another seed."""
    torch.manual_seed(1 if resume and not lora else 0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(family, **CONFIGS[family]))
    if lora:
        torch.manual_seed(1 if resume else 0)
        model = peft.get_peft_model(model, peft.LoraConfig(r=3, target_modules=["v_proj", "q_proj", "up_proj"]))
    for name, parameter in model.named_parameters():
        if name.startswith(tuple(frozen)):
            parameter.requires_grad_(False)
    sharding = {}
    if fsdp:
        allow_fsdp_on_cpu()
        sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{fsdp.upper()}_STATE_DICT"}}
    arguments = TrainingArguments(
        folder,
        max_steps=STEPS,
        save_steps=SAVED_AT,
        per_device_train_batch_size=rows,
        learning_rate=0.02,
        weight_decay=0.1,
        warmup_steps=2,
        logging_steps=1,
        use_cpu=True,
        report_to="none",
        disable_tqdm=True,
        dataloader_pin_memory=False,
        **sharding,
    )
    trainer = Trainer(
        model,
        arguments,
        train_dataset=[{"input_ids": row, "labels": row} for row in ROWS],
        optimizers=(torch.optim.AdamW(model.parameters(), lr=0.02, weight_decay=0.3) if one_group else None, None),
        callbacks=[_SaveAsScript()] if one_group else None,
    )
    trainer.train(resume_from_checkpoint=resume)
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry and entry["step"] > SAVED_AT]


def convert(source, destination, **options):
    write = ckpttool.reshard if "dp" in options else ckpttool.convert
    return [entry.message for entry in write(source, destination, sync=False, **options).report]


def loads_alike(first, second):
    """Whether `from_pretrained` makes the same model of two folders."""
    one, other = (AutoModelForCausalLM.from_pretrained(folder).state_dict() for folder in (first, second))
    return one.keys() == other.keys() and all(torch.equal(one[name], other[name]) for name in one)


def draws(file):
    """What the three generators give after Trainer's way of restoring them, and after seeding them afresh."""

    def drawn():
        return [random.random(), np.random.rand(700).tolist(), torch.randn(700).tolist()]

    state = torch.load(file, weights_only=True)
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.random.set_rng_state(state["cpu"])
    restored = drawn()
    transformers.set_seed(torch.initial_seed())
    return restored, drawn()


def parameters(models):
    """For each model type and auto class: the live parameters, the saved tensors, and Trainer's decay group."""
    from transformers.core_model_loading import revert_weight_conversion

    found = {}
    for model_type, auto_class in models:
        config = AutoConfig.for_model(model_type)
        small = {"num_hidden_layers": 11, "num_layers": 2, "num_decoder_layers": 2, "num_experts": 2}
        for key, value in (small | {"n_routed_experts": 2, "num_local_experts": 2}).items():
            if getattr(config, key, None):
                setattr(config, key, min(getattr(config, key), value))
        with torch.device("meta"):
            model = getattr(transformers, auto_class).from_config(config)
        live = dict(model.named_parameters())
        found[f"{model_type} {auto_class}"] = {
            "live": list(live),
            "saved": {name: list(t.shape) for name, t in sorted(revert_weight_conversion(model, dict(live)).items())},
            "decay": [name for name in Trainer.get_decay_parameter_names(None, model) if name in live],
            "config": json.loads(config.to_json_string()),
        }
    return found


def lightning_losses(folder, resume=None):
    import lightning

    class Regression(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.BatchNorm1d(7), torch.nn.Linear(7, 1))
            self.losses = []

        def training_step(self, batch):
            loss = (self.layers(batch)[:, 0] - batch.sum(1).sin()).square().mean()
            self.losses.append(loss.item())
            return loss

        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.parameters(), lr=0.05)
            return [optimizer], [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)]

    torch.manual_seed(0)
    data = torch.utils.data.DataLoader(torch.randn(12, 5), batch_size=4)
    torch.manual_seed(1 if resume else 0)
    model = Regression()
    saver = lightning.pytorch.callbacks.ModelCheckpoint(folder, filename="{step}", save_top_k=-1)
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
    lightning.Trainer(accelerator="cpu", max_epochs=3, callbacks=[saver], **quiet).fit(model, data, ckpt_path=resume)
    return model.losses
