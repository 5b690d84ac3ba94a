"""Prints how far `fit` through gradwire is from Keras's own, and from itself when it is interrupted."""

import json
import sys
from contextlib import suppress

import keras
import numpy as np

import gradwire.keras

optimizers = keras.optimizers
OPTIMIZERS = {
    "adamw": lambda: optimizers.AdamW(
        optimizers.schedules.CosineDecay(0.05, 12), weight_decay=0.1, global_clipnorm=1
    ),
    "rmsprop": lambda: optimizers.RMSprop(0.01, rho=0.8, momentum=0.5, use_ema=True, ema_momentum=0.5),
}


class Die(keras.callbacks.Callback):
    def __init__(self, after):
        self.left = after

    def on_train_batch_end(self, batch, logs=None):
        self.left -= 1
        if not self.left:
            raise InterruptedError


def fit(optimizer, *callbacks):
    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = [layers.Dense(8, use_bias=False), layers.BatchNormalization(), layers.Dropout(0.3)]
    model = keras.Sequential([keras.Input((3,)), *hidden, layers.Dense(1, kernel_constraint="non_neg")])
    model.compile(optimizer(), "mse")
    x = np.random.default_rng(0).normal(size=(32, 3)).astype("f4")
    history = model.fit(x, x.sum(1), batch_size=8, epochs=3, verbose=0, callbacks=list(callbacks))
    return np.concatenate([weight.ravel() for weight in model.get_weights()]), history.history.get("loss")


def gaps(name, optimizer):
    own, losses = fit(optimizer)
    unbroken, _ = fit(optimizer, callback := gradwire.keras.Callback(name))
    for after in (2, 6):
        with suppress(InterruptedError):
            fit(optimizer, gradwire.keras.Callback(f"{name}-broken"), Die(after))
    resumed, rest = fit(optimizer, gradwire.keras.Callback(f"{name}-broken"))
    reported = [record["metrics"]["loss"] for record in callback.session.history() if record["metrics"]]
    return {
        "to_keras": float(abs(unbroken - own).max()),
        "to_unbroken": float(abs(resumed - unbroken).max()),
        "epochs_left": len(rest),
        "losses": float(abs(np.subtract(reported, losses)).max()),
    }


print(json.dumps(gaps(sys.argv[1], OPTIMIZERS[sys.argv[2]])))
