"""Models that Keras trains and saves, with the live variables as the truth."""

import hashlib

import keras
import numpy as np
from keras import layers, optimizers

DATA = np.random.default_rng(0).normal(size=(8, 5, 6)).astype("float32")


class Block(layers.Layer):
    """Its attributes sort against the order in which they were made."""

    def __init__(self, widths, **keywords):
        super().__init__(**keywords)
        self.widths = widths
        self.up, self.down = (layers.Dense(width) for width in widths)

    def call(self, x):
        return self.down(self.up(x))

    def get_config(self):
        return {**super().get_config(), "widths": self.widths}


def mixed():
    x = inputs = keras.Input((5, 6))
    x = layers.BatchNormalization()(layers.Dense(6)(x))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x))
    x = keras.Sequential([layers.Dense(6, trainable=False), layers.Dense(6)])(x)
    return keras.Model(inputs, layers.Bidirectional(layers.GRU(2))(Block([7, 6])(x)))


def chain(*middle):
    return keras.Sequential([keras.Input((5, 6)), layers.Dense(6), *middle, layers.Dense(6), layers.Dense(3)])


def schedule():
    return optimizers.schedules.CosineDecay(0.01, 100)


CASES = {
    "mixed.keras": (mixed, lambda: optimizers.AdamW(0.01, amsgrad=True, use_ema=True)),
    "sgd.keras": (lambda: chain(layers.Dense(6, trainable=False)), lambda: optimizers.SGD(0.05, 0.9, nesterov=True)),
    "scheduled.keras": (chain, lambda: optimizers.SGD(schedule(), 0.9)),
    "rmsprop.keras": (chain, lambda: optimizers.RMSprop(momentum=0.5, centered=True)),
    "nadam.keras": (chain, optimizers.Nadam),
    "scaled.keras": (chain, lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), initial_scale=64.0)),
    "adafactor.keras": (chain, optimizers.Adafactor),
    "adam.weights.h5": (lambda: chain(layers.BatchNormalization()), optimizers.Adam),
    "amsgrad.weights.h5": (chain, lambda: optimizers.Adam(schedule(), amsgrad=True)),
    "frozen.weights.h5": (lambda: chain(layers.Dense(6, trainable=False)), optimizers.Adam),
    "twins.weights.h5": (lambda: chain(Block([6, 6])), optimizers.Adam),
    "sharded.weights.json": (chain, optimizers.Adamax),
    "legacy.h5": (lambda: chain(layers.BatchNormalization()), optimizers.Adam),
    "folder": (chain, optimizers.Adadelta),
}


def digest(variable):
    return hashlib.sha1(keras.ops.convert_to_numpy(variable).tobytes()).hexdigest()


def save(folder):
    """For each case: every weight, and each slot as [its weight, Keras's name for it, its value]."""
    truth = {"data": DATA.tolist()}
    for name, (make_model, make_optimizer) in CASES.items():
        keras.utils.set_random_seed(0)
        model, path = make_model(), f"{folder}/{name}"
        model.compile(make_optimizer(), "mse")
        target = np.ones((len(DATA), *model.output_shape[1:]), "float32")
        for _ in range(3):
            model.train_on_batch(DATA, target)
        if ".weights." in name:
            model.save_weights(path, max_shard_size=5e-7 if name.endswith("json") else None)
        else:
            model.save(path, **({} if "." in name else {"zipped": False}))
        optimizer = getattr(model.optimizer, "inner_optimizer", model.optimizer)
        slots = [
            [digest(weight), variable.name.removeprefix(prefix), digest(variable)]
            for weight in model.trainable_variables
            for variable in optimizer.variables
            if variable.name.startswith(prefix := weight.path.replace("/", "_") + "_")
        ]
        truth[name] = {"weights": [digest(weight) for weight in model.weights], "slots": slots}
        truth[name]["losses"] = [model.reset_metrics() or float(model.train_on_batch(DATA, target)) for _ in range(3)]
    return truth
