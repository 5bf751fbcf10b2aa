"""The real Trainer resumes the folder, and is stopped as it starts its first step."""

from __future__ import annotations

import sys
from contextlib import suppress
from tempfile import TemporaryDirectory
from typing import Any

from accelerate.state import AcceleratorState, PartialState
from accelerate.utils import DistributedType

from ckpttool.native.rank import Job, Resumed

# Trainer would import DeepSpeed wherever it is installed, which takes seconds.
sys.modules.setdefault("deepspeed", None)  # type: ignore[arg-type]

from transformers import Trainer, TrainingArguments  # noqa: E402


class _ResumedError(Exception):
    """Leaves the training loop."""


class _Loader(Trainer):  # type: ignore[misc]
    job: Job

    def create_optimizer(self, *arguments: Any, **keywords: Any) -> Any:
        """Trainer makes two groups. Any other optimizer is a script's."""
        if self.optimizer is None and not (self.job.with_optimizer and len(self.job.groups) == 2):
            self.optimizer: Any = self.job.new_optimizer()
        return super().create_optimizer(*arguments, **keywords)

    def _load_optimizer_and_scheduler(self, checkpoint: str) -> None:
        if self.job.with_optimizer:
            super()._load_optimizer_and_scheduler(checkpoint)

    def training_step(self, *_: Any, **__: Any) -> None:
        raise _ResumedError


def resume(job: Job) -> Resumed:
    form, step, sharding = job.settings["fsdp"], job.settings["step"], {}
    if form != "none":
        allow_fsdp_on_cpu()
        sharding = {"fsdp": True, "fsdp_config": {"version": 2, "state_dict_type": f"{form.upper()}_STATE_DICT"}}
    with TemporaryDirectory() as folder:
        arguments = TrainingArguments(
            folder,
            max_steps=step + 1,
            ignore_data_skip=True,
            use_cpu=job.device_type == "cpu",
            ddp_find_unused_parameters=True,
            remove_unused_columns=False,
            dataloader_pin_memory=False,
            report_to="none",
            disable_tqdm=True,
            **sharding,
        )
        optimizer = job.optimizer_class, dict(job.groups[0].settings)
        trainer = _Loader(job.model, arguments, train_dataset=[{"row": 0}] * job.mesh.size)
        trainer.job, trainer.optimizer_cls_and_kwargs = job, optimizer
        job.start_loading()
        with suppress(_ResumedError):
            trainer.train(resume_from_checkpoint=job.path)
    if trainer.state.global_step != step:
        raise ValueError(f"Trainer is at step {trainer.state.global_step}, but the checkpoint at {step}")
    if job.with_optimizer and trainer.lr_scheduler.last_epoch != (position := job.settings["scheduler"]):
        raise ValueError(f"Trainer's scheduler is at step {trainer.lr_scheduler.last_epoch}, not {position}")
    return Resumed(job, trainer.optimizer.optimizer, trainer.model_wrapped)


def allow_fsdp_on_cpu() -> None:
    """accelerate enables FSDP only on accelerators. Everything after this switch is its own code."""
    original = AcceleratorState.__init__

    def initialise(self: Any, *arguments: Any, **keywords: Any) -> None:
        original(self, *arguments, **keywords)
        if keywords.get("fsdp_plugin") is not None:
            self.fsdp_plugin = keywords["fsdp_plugin"]
            self.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP

    AcceleratorState.__init__ = initialise
