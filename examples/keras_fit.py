"""Fits a small network with Keras, under KERAS_BACKEND=jax or torch. Kill it at any moment; run it again."""

import keras
import numpy as np

import gradwire.keras

keras.utils.set_random_seed(0)
x = np.random.normal(size=(256, 4)).astype("float32")
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(32, "tanh"), keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(0.01), "mse")
model.fit(x, x.sum(1), epochs=10, callbacks=[gradwire.keras.Callback("keras-example")])
print("sum of the weights:", sum(weight.sum() for weight in model.get_weights()))
