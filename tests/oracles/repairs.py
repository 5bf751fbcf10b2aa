"""Trainer and DeepSpeed resume from repaired saves. Each function returns, by damage, their losses and the right ones.

Run through `support.ranks`.
"""

import shutil
from pathlib import Path

import torch.distributed as dist
from deepspeed_runs import batch, deepspeed
from edits import END, PEAK, SAVED_AT, VOCABULARY, by_hand, model_for, optimizer_for
from transformers import Trainer, TrainingArguments

import ckpttool


def repaired(run, label, pattern, keep_previous=True, **keywords):
    """The run up to SAVED_AT with some files cut short, after a repair."""
    source, destination = Path(f"{run}-{label}"), f"{run}-{label}-repaired"
    if not dist.is_initialized() or dist.get_rank() == 0:
        saves = [f"*[-p]{step}" for step in range(1, END + 1) if step > SAVED_AT or not keep_previous]
        shutil.copytree(run, source, ignore=shutil.ignore_patterns(*(s for s in saves if s != f"*[-p]{SAVED_AT}")))
        (file,) = source.glob(pattern)
        file.write_bytes(file.read_bytes()[: file.stat().st_size // 2])
        assert not ckpttool.repair(source, destination, sync=False, **keywords).was_sound
    if dist.is_initialized():
        dist.barrier()
    return destination


def with_trainer(folder):
    def run(resume=None):
        arguments = TrainingArguments(
            folder if resume is None else f"{resume}-run",
            max_steps=END,
            warmup_steps=2,
            learning_rate=PEAK,
            weight_decay=0.1,
            max_grad_norm=0,
            save_steps=1 if resume is None else END,
            logging_steps=1,
            per_device_train_batch_size=12,
            optim="adamw_torch",
            use_cpu=True,
            report_to=[],
            disable_tqdm=True,
            train_sampling_strategy="sequential",
        )
        rows = [{"input_ids": row, "labels": row} for step in range(END) for row in batch(step, VOCABULARY)]
        trainer = Trainer(model_for(resume and "other"), arguments, train_dataset=rows)
        trainer.train(resume_from_checkpoint=resume)
        assert ckpttool.validate(f"{arguments.output_dir}/checkpoint-{END}").ok
        logs = [entry for entry in trainer.state.log_history if "loss" in entry and entry["step"] > SAVED_AT][:3]
        return [entry[key] for entry in logs for key in ("loss", "learning_rate")]

    whole, results = run(), {}
    for name in "trainer_state.json", "scheduler.pt", "rng_state.pth", "optimizer.pt":
        for previous in True, False:
            label = f"{name}-{previous}"
            path = repaired(folder, label, f"checkpoint-{SAVED_AT}/{name}", previous, allow_loss=True)
            results[label] = run(path), by_hand("reset") if name == "optimizer.pt" else whole
    return results


def with_deepspeed(folder, stage):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)
    rank, ranks = dist.get_rank(), dist.get_world_size()

    def run(load=None):
        model = model_for(load and "other")
        optimizer, scheduler = optimizer_for(model, schedule="cosine")
        config = {"zero_optimization": {"stage": stage}, "train_micro_batch_size_per_gpu": 12 // ranks}
        config |= {"gradient_clipping": 0.0}
        engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, lr_scheduler=scheduler, config=config)
        if load:
            engine.load_checkpoint(load)
        seen = []
        while engine.global_steps < SAVED_AT + 3:
            rows = batch(engine.global_steps, VOCABULARY, rank, ranks)
            loss = engine(input_ids=rows, labels=rows).loss
            engine.backward(loss)
            dist.all_reduce(total := loss.detach().clone())
            seen += [total.item() / ranks, optimizer.param_groups[0]["lr"]]
            engine.step()
            if not load and engine.global_steps <= SAVED_AT:
                engine.save_checkpoint(folder)
        return seen[-6:]

    whole, tag = run(), f"global_step{SAVED_AT}"
    results = {"latest": (run(repaired(folder, "latest", "latest")), whole)}
    if stage == 3:
        config = model_for().config.to_dict()
        path = repaired(folder, "model", f"{tag}/zero_pp_rank_0_*model_states.pt", config=config)
        results["model"] = run(path), whole
    else:
        path = repaired(folder, "optimizer", f"{tag}/zero_pp_rank_1_*optim_states.pt", allow_loss=True)
        results["optimizer"] = run(path), by_hand("reset", "cosine")
    return results
