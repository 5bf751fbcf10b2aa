"""Data and small training runs for the tests of `verify`."""

import numpy as np
import torch

from support import models

VOCABULARY, ROWS, COLUMNS = 64, 6, 9
LLAMA = {"vocab_size": VOCABULARY, "num_hidden_layers": 4, "hidden_size": 32, "head_dim": 4, "intermediate_size": 24}


def formula_tokens(path, vocabulary, columns):
    """The 12 rows of each of the first six steps of the DeepSpeed and Megatron samples."""
    s, b, t = np.ogrid[:6, :12, :columns]
    np.save(path, ((17 * s + 29 * b + 5 * t * t + 3 * t * b + 1) % vocabulary).reshape(-1, columns))
    return path


def trainer_tokens(path, vocabulary):
    """The rows of the Trainer samples, in the order of the first epoch's shuffle."""
    i, j = np.ogrid[:64, :16]
    rows = 3 + (7 * i + j * (1 + i % 5) + j * j * (i % 3)) % (vocabulary - 3)
    np.save(path, rows[torch.randperm(64, generator=torch.Generator().manual_seed(42)).numpy()])
    return path


def learnable_rows():
    return (torch.arange(ROWS)[:, None] * 11 + torch.arange(COLUMNS) * 3) % VOCABULARY


def train(model, optimizer, steps, scheduler=None):
    losses = []
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model(learnable_rows(), labels=learnable_rows()).loss
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def trained_llama(folder, steps=25):
    """Write `run.pt`, `config.json` and `rows.npy` for a model far below its starting loss; return the next losses."""
    model = models.tiny("llama", **LLAMA)
    optimizer = torch.optim.Adam(model.named_parameters(), lr=5e-3)
    scheduler = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda _: 1.0)
    losses = train(model, optimizer, steps, scheduler)
    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "scheduler": scheduler.state_dict()}
    torch.save({**state, "step": steps, "loss": losses[-1]}, folder / "run.pt")
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    np.save(folder / "rows.npy", learnable_rows().numpy())
    return train(model, optimizer, 3, scheduler)


def perceptron():
    """A `--model` factory."""
    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(5, 7), torch.nn.Tanh(), torch.nn.Linear(7, 3))

    def batches(step, rows):
        generator = torch.Generator().manual_seed(step)
        return torch.randn(rows, 5, generator=generator), torch.randint(3, (rows,), generator=generator)

    return model, batches, lambda model, batch: torch.nn.functional.cross_entropy(model(batch[0]), batch[1])


def trained_perceptron(path, make_optimizer):
    """Save after four steps of four rows, and return the next three losses."""
    model, batches, loss_of = perceptron()
    optimizer, losses = make_optimizer(model.parameters()), []
    for step in range(7):
        if step == 4:
            torch.save({"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}, path)
        optimizer.zero_grad()
        loss = loss_of(model, batches(step, 4))
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses[4:]
