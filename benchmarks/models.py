"""The tensors that steps are timed on."""

import numpy as np

FLAT = {"1k": 1_000, "100k": 100_000, "1M": 1_000_000, "25M": 25_000_000}
PUBLISHED = {"resnet18": "timm/resnet18.a1_in1k", "distilgpt2": "distilbert/distilgpt2"}
LARGE = {"bart-large": "facebook/bart-large-cnn"}  # 406M parameters; only when it is asked for


def shapes(size):
    """Name → shape. A published model gives its trainable tensors."""
    if size in FLAT:
        return {"w": (FLAT[size],)}
    from huggingface_hub import hf_hub_download
    from safetensors import safe_open

    with safe_open(hf_hub_download((PUBLISHED | LARGE)[size], "model.safetensors"), "np") as file:
        names = [name for name in file.offset_keys() if name.endswith(("weight", "bias"))]
        # GPT-2's file also has its attention masks, under the name of a bias.
        return {
            name: tuple(file.get_slice(name).get_shape()) for name in names if not name.endswith(".attn.bias")
        }


def tensors(size, seed=0):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in shapes(size).items()}
