"""The batches of a verification, which all of its runs share."""

from __future__ import annotations

import json

import torch

from ...architectures.recognition import dimensions
from ...checkpoint.checkpoint import Checkpoint
from ...errors import UsageError
from ...report import Report
from ...tensors.build import from_bytes
from .data import DataFile
from .request import Request
from .task import Batch, Task, rows_of

_ROWS, _MOST_ROWS, _TOKENS, _MOST_TOKENS = 4, 64, 64, 4096
"""Default and largest rows and tokens of a batch, unless the user chooses. They keep a resume short on a CPU."""
_EVAL_BATCHES = 8


class Feed:
    def __init__(self, checkpoint: Checkpoint, request: Request, report: Report) -> None:
        self.request, self.report, self.first_step = request, report, checkpoint.trainer.step or 0
        files = {"config.json": from_bytes(json.dumps(checkpoint.config, default=str).encode()), **checkpoint.files}
        self.data, self.eval_data = (
            None if path is None else DataFile(path, files, request.tokenizer)
            for path in (request.data, request.eval_data)
        )
        data, trainer = self.data, checkpoint.trainer
        positions = dimensions(checkpoint).get("max_position_embeddings")
        columns = data.columns if data and data.columns else _TOKENS
        self.seq_len = request.seq_len or min(columns, positions or columns)
        saved = trainer.batch_size or (data.length if data and not data.is_stream else None)
        affordable = saved and saved <= _MOST_ROWS and (saved * self.seq_len <= _MOST_TOKENS or positions is None)
        default_rows = saved if data and saved and affordable else max(_ROWS, request.replicas or 1)
        self.rows = request.batch_size or default_rows
        if request.replicas and request.replicas > self.rows:
            raise UsageError(f"{self.rows} rows cannot be cut into {request.replicas} replicas")
        self.start = request.start or 0
        if data and not data.is_text and request.start is None:
            self.start = trainer.samples or 0
            if trainer.samples is None and trainer.batches is not None:
                self.start = round(trainer.batches * (trainer.batch_size or self.rows))
            elif trainer.samples is None and self.first_step:
                rows = trainer.batch_size or self.rows
                self.start = self.first_step * rows
                report.add("assumed", f"each of the {self.first_step} finished steps took {rows} rows of the data")
        self.batches: list[Batch] = []
        self.eval_batches: list[Batch] = []

    def fill(self, task: Task) -> str:
        """Make the batches, and describe them."""
        request, length = self.request, task.seq_len or self.request.seq_len
        for number in range(request.steps):
            step = self.first_step + number
            if self.data:
                batch = task.batch(self.data.take(self.start + number * self.rows, self.rows, length))
            else:
                seed = (request.seed * 1_000_003 + step) % (1 << 63)
                batch = task.synthetic(step, self.rows, torch.Generator().manual_seed(seed))
            if not rows_of(batch):
                raise UsageError("a batch must be a tensor, or a tuple or dict of them, with rows on the first axis")
            self.batches.append(batch)
        if self.eval_data:
            count = min(self.eval_data.rows(length), _EVAL_BATCHES * self.rows)
            self.eval_batches = [
                task.batch(self.eval_data.take(first, min(self.rows, count - first), length))
                for first in range(0, count, self.rows)
            ]
        shape = f"{rows_of(self.batches[0])} rows" + (f" of {task.seq_len} tokens" if task.seq_len else "")
        if self.data is None:
            return f"{'the factory' if request.model else 'synthetic'} (seed {request.seed}), {shape}"
        available = self.data.rows(length)
        if self.start + request.steps * self.rows > available:
            self.report.add("note", f"the data has {available:,} rows, so it is read again from its beginning")
        return f"{self.data.path} from row {self.start % available:,}, {shape}"
