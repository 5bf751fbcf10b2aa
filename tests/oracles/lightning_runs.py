"""Lightning's real DeepSpeed and FSDP strategies, made to accept a CPU. Run through `support.ranks`."""

import deepspeed_runs
import lightning
import torch
import torch.distributed as dist
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.plugins.environments import TorchElasticEnvironment
from lightning.pytorch.strategies import DeepSpeedStrategy, FSDPStrategy, deepspeed
from lightning.pytorch.trainer.connectors.accelerator_connector import _AcceleratorConnector

import ckpttool

ROWS, STEPS = 12, 3

deepspeed.CUDAAccelerator = CPUAccelerator
deepspeed._validate_device_index_selection = lambda devices: None
_AcceleratorConnector._check_strategy_and_fallback = lambda self: None


class CpuDeepSpeed(DeepSpeedStrategy):
    @property
    def root_device(self):
        return torch.device("cpu", 0)


class CpuFsdp(FSDPStrategy):
    def _setup_model(self, model):
        wrap = torch.distributed.fsdp.FullyShardedDataParallel
        return wrap(model, device_id=torch.device("cpu"), **self.kwargs)


class Model(lightning.LightningModule):
    def __init__(self, width):
        super().__init__()
        self.save_hyperparameters()
        self.net = torch.nn.Sequential(torch.nn.Linear(4, width), torch.nn.Tanh(), torch.nn.Linear(width, 1))
        self.losses = []

    def loss(self, rows):
        rows = rows.to(self.dtype)
        return (self.net(rows) - rows.sum(1, keepdim=True).sin()).float().square().mean()

    def training_step(self, _):
        loss = self.loss(rows_at(self.global_step).chunk(self.trainer.world_size)[self.global_rank])
        self.losses.append(self.trainer.strategy.reduce(loss.detach().clone()).item())
        return loss

    def configure_optimizers(self):
        weights, biases = ([p for name, p in self.named_parameters() if end in name] for end in ("weight", "bias"))
        optimizer = torch.optim.AdamW([{"params": weights}, {"params": biases, "weight_decay": 0.0}], 0.05)
        scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 2, 0.5)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": scheduler, "interval": "step"}}


def rows_at(step):
    return torch.randn(ROWS, 4, generator=torch.Generator().manual_seed(step))


def fit(strategy, folder, load=None, precision="32-true"):
    """Two epochs of three steps, with a save after each; the losses of the second. `strategy` may be a ZeRO stage."""
    torch.manual_seed(0)
    ranks, model = dist.get_world_size() if strategy else 1, Model(5)
    shared = {"cluster_environment": TorchElasticEnvironment(), "process_group_backend": "gloo"}
    if strategy == "fsdp":
        strategy = CpuFsdp(state_dict_type="sharded", auto_wrap_policy={torch.nn.Linear}, **shared)
    elif strategy:
        buckets = {"reduce_bucket_size": 1000, "allgather_bucket_size": 1000, "overlap_comm": False}
        strategy = CpuDeepSpeed(stage=strategy, logging_batch_size_per_gpu=ROWS // ranks, **buckets, **shared)
    saving = ModelCheckpoint(save_top_k=-1)
    # The constructor would make the path absolute, and it is saved.
    saving.dirpath = folder
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=ranks,
        strategy=strategy or "auto",
        precision=precision,
        max_epochs=2,
        gradient_clip_val=1e9 if isinstance(strategy, DeepSpeedStrategy) else None,
        callbacks=[saving],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, [0] * STEPS, ckpt_path=load)
    return {"losses": model.losses[-STEPS:], "updates": len(model.losses), "step": trainer.global_step}


def loaded_loss(path):
    return Model.load_from_checkpoint(path).loss(rows_at(STEPS)).item()


def convert(source, destination, arguments):
    ckpttool.convert(source, destination, **arguments)


reshard = deepspeed_runs.reshard
