"""Makes test values, and compares them bit for bit."""

import dataclasses
import struct
import sys
from collections import deque

import ml_dtypes
import numpy as np

NUMPY_DTYPES = sorted(
    {np.dtype(code) for code in "?" + np.typecodes["AllInteger"] + np.typecodes["AllFloat"]},
    key=str,
)
ML_DTYPES = [
    np.dtype(getattr(ml_dtypes, name))
    for name in ml_dtypes.__all__
    if name.startswith(("bfloat16", "float8_"))
]


def random_array(shape, dtype, seed=0):
    """Give random bit patterns, NaNs and all."""
    dtype, random = np.dtype(dtype), np.random.default_rng(seed)
    size = int(np.prod(shape)) * dtype.itemsize
    bits = random.integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


def torch_bytes(tensor):
    import torch

    if not tensor.numel():
        return b""
    dense = tensor.detach().cpu().resolve_conj().resolve_neg().contiguous()
    return dense.flatten().clone().view(torch.uint8).numpy().tobytes()


def assert_same(found, expected, path="value"):
    """Assert equal types, order and bits, all the way down."""
    torch = sys.modules.get("torch")
    assert type(found) is type(expected), f"{path}: {type(found)} is not {type(expected)}"
    if isinstance(expected, np.ndarray | np.generic):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), path
        assert np.asarray(found).tobytes() == np.asarray(expected).tobytes(), path
    elif torch and isinstance(expected, torch.Tensor):
        assert (found.shape, found.dtype) == (expected.shape, expected.dtype), path
        assert torch_bytes(found) == torch_bytes(expected), path
    elif dataclasses.is_dataclass(expected):
        for field in dataclasses.fields(expected):
            name = field.name
            assert_same(getattr(found, name), getattr(expected, name), f"{path}.{name}")
    elif isinstance(expected, dict):
        assert_same(list(found), list(expected), f"keys of {path}")
        for key, ours, theirs in zip(expected, found.values(), expected.values(), strict=True):
            assert_same(ours, theirs, f"{path}[{key!r}]")
    elif isinstance(expected, list | tuple | deque):
        assert len(found) == len(expected), path
        for number, (ours, theirs) in enumerate(zip(found, expected, strict=True)):
            assert_same(ours, theirs, f"{path}[{number}]")
    elif isinstance(expected, float):
        assert struct.pack("d", found) == struct.pack("d", expected), path
    else:
        assert found == expected, path
