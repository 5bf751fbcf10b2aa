"""Saves by the real Orbax, optax and flax, each with the leaves that were saved. It needs JAX, so CI does not run it.

python tests/oracles/orbax_runs.py OUT [CASE ...]
"""

import hashlib
import json
import os
import sys
from pathlib import Path

os.environ["XLA_FLAGS"] = "--xla_force_host_platform_device_count=4"

import flax
import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import nnx
from flax.training import train_state
from jax.sharding import Mesh, NamedSharding, PartitionSpec

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(optax.linear_schedule(1e-2, 0, 10)))
LABELS = {"dense": {"kernel": "matrix", "bias": "rest"}, "value": "rest"}
OPTIMIZERS = {
    "adamw": ADAMW,
    "sgd": optax.sgd(0.1, 0.9),
    "plain_sgd": optax.sgd(0.1),
    "adafactor": optax.adafactor(0.1, min_dim_size_to_factor=4),
    "multisteps": optax.MultiSteps(optax.adam(0.1), 2),
    "injected": optax.inject_hyperparams(optax.adamw)(0.1, b1=0.8, weight_decay=0.01),
    "amsgrad": optax.amsgrad(0.1),
    "lion": optax.lion(0.1),
    "rmsprop": optax.rmsprop(0.1, momentum=0.9),
    "adagrad": optax.adagrad(0.1),
    "adamax": optax.adamax(0.1),
    "partitioned": optax.multi_transform({"matrix": optax.adam(0.1), "rest": optax.sgd(0.1, 0.9)}, LABELS),
    "finite": optax.apply_if_finite(optax.chain(optax.adam(0.1), optax.ema(0.9)), 3),
}


def trained(optimizer, steps=3, dtype=jnp.float32):
    rng = np.random.default_rng(0)
    params = {"dense": {"kernel": rng.normal(size=(24, 16)), "bias": np.zeros(16)}, "value": rng.normal(size=(2, 6, 4))}
    params = jax.tree.map(lambda x: jnp.asarray(x, dtype), params)
    state = train_state.TrainState.create(apply_fn=None, params=params, tx=optimizer)
    for _ in range(steps):
        state = state.apply_gradients(
            grads=jax.tree.map(lambda x: jnp.asarray(rng.normal(size=x.shape), dtype), params)
        )
    return state


def sharded(state):
    mesh = Mesh(np.array(jax.devices()).reshape(2, 2), ("x", "y"))
    return jax.tree.map(lambda x: jax.device_put(x, NamedSharding(mesh, PartitionSpec(*"xy"[: jnp.ndim(x)]))), state)


def pytree(folder, state, chunk_bytes=None, **options):
    sizes = jax.tree.map(lambda _: ocp.SaveArgs(chunk_byte_size=chunk_bytes), state)
    ocp.Checkpointer(ocp.PyTreeCheckpointHandler(**options)).save(folder, ocp.args.PyTreeSave(state, save_args=sizes))
    return state


def run(folder):
    options = ocp.CheckpointManagerOptions(step_prefix="checkpoint", step_format_fixed_length=4)
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step in 1, 2:
            state = trained(ADAMW, step)
            items = {"state": ocp.args.StandardSave(state), "data": ocp.args.JsonSave({"position": 8 * step})}
            manager.save(step, args=ocp.args.Composite(**items))
    return state


def best(folder):
    options = ocp.CheckpointManagerOptions(best_fn=lambda metrics: metrics["loss"], best_mode="min")
    with ocp.CheckpointManager(folder, options=options) as manager:
        for step, loss in enumerate([3.0, 1.0, 2.0, 2.5]):
            state = trained(OPTIMIZERS["sgd"], step)
            items = {"params": state.params, "opt_state": state.opt_state}
            saves = {name: ocp.args.StandardSave(tree) for name, tree in items.items()}
            saves["key"] = ocp.args.JaxRandomKeySave(jax.random.key(1))
            manager.save(step, args=ocp.args.Composite(**saves), metrics={"loss": loss})
    return items


def with_nnx(folder):
    rngs = nnx.Rngs(0)
    model = nnx.Sequential(nnx.Linear(5, 7, rngs=rngs), nnx.BatchNorm(7, rngs=rngs), nnx.Dropout(0.1, rngs=rngs))
    optimizer = nnx.Optimizer(model, optax.adam(0.1), wrt=nnx.Param)
    optimizer.update(model, nnx.grad(lambda model: (model(jnp.eye(5)) ** 3).sum())(model))
    return pytree(folder, {"model": nnx.state(model), "optimizer": nnx.state(optimizer)})


def v1(folder):
    from orbax.checkpoint import v1

    v1.save(folder, state := {"params": trained(ADAMW, 0).params, "step": 7})
    return state


def msgpack(folder):
    folder.mkdir()
    flax.serialization.MAX_CHUNK_SIZE = 500
    for step in 1, 2:
        state = trained(ADAMW, step, jnp.bfloat16)
        (folder / f"checkpoint_{step}").write_bytes(flax.serialization.to_bytes(state))
    return state


def odd(folder, **options):
    state = trained(OPTIMIZERS["sgd"])
    variables = {"params": state.params, "batch_stats": {"mean": np.arange(3.0), "a.b/c": np.ones(2, bool)}}
    others = {"rng": jax.random.key(3), "note": "text", "epoch": 2, "lr": 0.5, "none": None, "ema_params": state.params}
    return pytree(folder, {"variables": variables, "opt_state": state.opt_state, **others}, **options)


CASES = {
    **{name: lambda folder, tx=tx: pytree(folder, trained(tx)) for name, tx in OPTIMIZERS.items()},
    "zarr3": lambda folder: pytree(folder, sharded(trained(ADAMW, dtype=jnp.bfloat16)), 128, use_zarr3=True),
    "zarr3_plain": lambda folder: pytree(folder, sharded(trained(ADAMW)), use_zarr3=True, use_ocdbt=False),
    "zarr2_sharded": lambda folder: pytree(folder, sharded(trained(ADAMW)), 128),
    "zarr2_plain": lambda folder: pytree(folder, trained(OPTIMIZERS["sgd"]), 800, use_ocdbt=False),
    "uncompressed": lambda folder: pytree(folder, trained(ADAMW), use_compression=False),
    "uncompressed3": lambda folder: pytree(folder, trained(ADAMW), use_compression=False, use_zarr3=True),
    "odd_plain": lambda folder: odd(folder, use_ocdbt=False),
    **{case.__name__: case for case in (run, best, with_nnx, v1, msgpack, odd)},
}


def digests(tree):
    """The dtype, shape and hash of each array, by its dotted path."""
    found = {}
    for path, leaf in jax.tree.leaves_with_path(tree):
        if isinstance(leaf, jax.Array | np.ndarray):
            is_key = jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)
            array = np.asarray(jax.random.key_data(leaf) if is_key else leaf)
            digest = hashlib.sha256(array.tobytes()).hexdigest()[:12]
            found[jax.tree_util.keystr(path, simple=True, separator=".")] = (
                f"{array.dtype} {list(array.shape)} {digest}"
            )
    return found


if __name__ == "__main__":
    out = Path(sys.argv[1]).resolve()
    out.mkdir(exist_ok=True)
    for name in sys.argv[2:] or CASES:
        (out / f"{name}.json").write_text(json.dumps(digests(CASES[name](out / name)), indent=0) + "\n")
        for marker in (out / name).rglob("commit_success.txt"):
            marker.write_text(marker.read_text().replace(f"{out}/", ""))
