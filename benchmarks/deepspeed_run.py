"""One rank of a real DeepSpeed run on a CPU, which takes one step with a GPT-2 in bf16 and saves."""

import importlib
import os

os.environ.update(DS_ACCELERATOR="cpu", MASTER_PORT="29500", TORCHDYNAMO_DISABLE="1")

import deepspeed
import torch
from transformers import GPT2Config, GPT2LMHeadModel

# Start-up would otherwise compile a C++ extension.
importlib.import_module("deepspeed.comm.torch").build_shm_op = lambda: None


def save(folder: str, stage: int, sizes: dict[str, int]) -> None:
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    with torch.device("meta"):
        model = GPT2LMHeadModel(GPT2Config(**sizes, bos_token_id=0, eos_token_id=0)).bfloat16()
    model.to_empty(device="cpu").tie_weights()
    noise = torch.randn(1 << 16).mul(0.02).bfloat16()
    for parameter in model.parameters():
        parameter.data.view(-1).copy_(noise.repeat(parameter.numel() // len(noise) + 1)[: parameter.numel()])
    groups = [
        {"params": [parameter for parameter in model.parameters() if parameter.ndim > 1], "weight_decay": 0.1},
        {"params": [parameter for parameter in model.parameters() if parameter.ndim == 1], "weight_decay": 0.0},
    ]
    zero = {"stage": stage, "overlap_comm": False, "reduce_bucket_size": 1 << 24, "allgather_bucket_size": 1 << 24}
    config = {"train_micro_batch_size_per_gpu": 3, "bf16": {"enabled": True}, "zero_optimization": zero}
    engine, *_ = deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config)
    tokens = torch.randint(sizes["vocab_size"], (1, 2))
    engine.backward(engine(input_ids=tokens, labels=tokens).loss)
    engine.step()
    engine.save_checkpoint(folder)
