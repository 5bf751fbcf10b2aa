"""Trainer and DeepSpeed resume from repaired saves. Each function returns, by damage, their losses and the right ones.

Run through `support.ranks`.
"""

import shutil
from pathlib import Path

import torch.distributed as dist
from deepspeed_runs import deepspeed
from edits import END, SAVED_AT, by_hand, engine_for, engine_step, logged, model_for, trainer_for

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
        output = folder if resume is None else f"{resume}-run"
        trainer = trainer_for(model_for(resume and "other"), output, save_steps=1 if resume is None else END)
        trainer.train(resume_from_checkpoint=resume)
        assert ckpttool.validate(f"{output}/checkpoint-{END}").ok
        return logged(trainer, after=SAVED_AT)

    whole, results = run(), {}
    for name in "trainer_state.json", "scheduler.pt", "rng_state.pth", "optimizer.pt":
        for previous in True, False:
            label = f"{name}-{previous}"
            path = repaired(folder, label, f"checkpoint-{SAVED_AT}/{name}", previous, allow_loss=True)
            results[label] = run(path), by_hand("reset") if name == "optimizer.pt" else whole
    return results


def with_deepspeed(folder, stage):
    deepspeed.init_distributed("gloo", auto_mpi_discovery=False)

    def run(load=None):
        engine = engine_for(model_for(load and "other"), stage, schedule="cosine")
        if load:
            engine.load_checkpoint(load)
        seen = []
        while engine.global_steps < SAVED_AT + 3:
            seen += engine_step(engine)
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
