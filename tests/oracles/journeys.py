"""Today's models in Trainer, in Trainer with ZeRO-3, and under FSDP2. Run through `support.ranks`.

Each function goes through all the models, so that the ranks start once.
"""

from pathlib import Path

import deepspeed_runs
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from accelerate.state import AcceleratorState
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from transformers import Trainer, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import ckpttool

STEPS, ROWS, IMAGE = 7, 4, 52
_TEXT = {
    "vocab_size": 53,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "head_dim": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "use_cache": False,
}
_EXPERTS = {**_TEXT, "num_experts_per_tok": 2, "moe_intermediate_size": 8}
_LATENT = {"kv_lora_rank": 6, "q_lora_rank": 6, "qk_rope_head_dim": 4, "qk_nope_head_dim": 4, "v_head_dim": 4}
_LINEAR = {"linear_key_head_dim": 4, "linear_value_head_dim": 4, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_VISION = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
MODELS = {
    transformers.DeepseekV3ForCausalLM: {
        **_EXPERTS,
        **_LATENT,
        "n_routed_experts": 4,
        "first_k_dense_replace": 1,
        "n_group": 1,
        "topk_group": 1,
    },
    transformers.GptOssForCausalLM: {**_EXPERTS, "num_local_experts": 3, "sliding_window": 4},
    transformers.Qwen3NextForCausalLM: {
        **_EXPERTS,
        **_LINEAR,
        "num_experts": 3,
        "shared_expert_intermediate_size": 8,
        "head_dim": 8,
        "layer_types": ["linear_attention", "full_attention"],
    },
    transformers.LlavaForConditionalGeneration: {
        "text_config": {**_TEXT, "model_type": "llama"},
        "vision_config": {**_VISION, "model_type": "clip_vision_model", "image_size": 4, "patch_size": 4},
        "image_token_index": IMAGE,
    },
}


def _models(seed):
    """A resumed run starts from other weights and buffers, so that whatever is not loaded shows in the loss."""
    for model_class, settings in MODELS.items():
        unset_hf_deepspeed_config()
        AcceleratorState._reset_state(reset_partial_state=True)
        torch.manual_seed(seed)
        model = model_class(model_class.config_class(**settings, initializer_range=0.3))
        for name, buffer in model.named_buffers():
            if name.endswith("e_score_correction_bias"):
                buffer.normal_()
        yield model.config.model_type, model


def _batch(model, step):
    tokens = deepspeed_runs.batch(step, IMAGE)[:ROWS]
    if model.config.model_type != "llava":
        return {"input_ids": tokens, "labels": tokens}
    tokens[:, 0] = IMAGE
    pixels = torch.randn(ROWS, 3, 4, 4, generator=torch.Generator().manual_seed(step))
    return {"input_ids": tokens, "labels": tokens, "pixel_values": pixels}


def in_trainer(root, run, load=None, *, save_at=STEPS + 1, **settings):
    """The loss of each step that this call trained, by model type and step."""
    losses, ranks = {}, dist.get_world_size() if dist.is_initialized() else 1
    for kind, model in _models(seed=bool(load)):
        batches = [_batch(model, step) for step in range(STEPS)]
        arguments = TrainingArguments(
            str(Path(root, kind, run)),
            max_steps=STEPS,
            save_steps=save_at,
            logging_steps=1,
            optim="adamw_torch",
            learning_rate=0.01,
            weight_decay=0.1,
            per_device_train_batch_size=ROWS // ranks,
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            dataloader_pin_memory=False,
            train_sampling_strategy="sequential",
            **settings,
        )
        rows = [{key: value[row] for key, value in batch.items()} for batch in batches for row in range(ROWS)]
        trainer = Trainer(model, arguments, train_dataset=rows)
        folder = load and Path(root, kind, load)
        start = transformers.TrainerState.load_from_json(folder / "trainer_state.json").global_step if load else 0
        trainer.train(resume_from_checkpoint=load and str(folder))
        logged = (entry for entry in trainer.state.log_history if "loss" in entry and entry["step"] > start)
        losses[kind] = {entry["step"]: entry["loss"] for entry in logged}
    return losses


def in_fsdp2(root, load):
    """A script that builds Trainer's optimizer, and loads as the manual shows."""
    losses = {}
    for kind, model in _models(seed=1):
        fully_shard(model)
        decayed = Trainer.get_decay_parameter_names(None, model)
        groups = [[p for name, p in model.named_parameters() if (name in decayed) == wanted] for wanted in (1, 0)]
        optimizer = torch.optim.AdamW([{"params": group} for group in groups])
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, 0, STEPS)
        weights, moments = get_state_dict(model, optimizer)
        state = {"model": weights, "optimizer": moments, "scheduler": scheduler.state_dict(), "step": 0}
        dcp.load(state, checkpoint_id=Path(root, kind, load))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
        scheduler.load_state_dict(state["scheduler"])
        losses[kind] = {}
        for step in range(state["step"], STEPS):
            loss = model(**{key: rows.chunk(2)[dist.get_rank()] for key, rows in _batch(model, step).items()}).loss
            loss.backward()
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            dist.all_reduce(total := loss.detach())
            losses[kind][step + 1] = total.item() / 2
    return losses


def convert(root, source, destination, **options):
    for model_class in MODELS:
        folder = Path(root, model_class.config_class.model_type)
        write = ckpttool.reshard if "dp" in options else ckpttool.convert
        write(folder / source, folder / destination, sync=False, **options)
