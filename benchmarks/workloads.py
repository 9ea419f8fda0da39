"""What is saved, and what one tensor-parallel rank of eight reads of it."""

import re
from collections.abc import Callable

import torch

from tests.support.models import GPT2, SMOLLM2, weights

Tensors = dict[str, torch.Tensor]

RANK, WORLD_SIZE = 3, 8
# GPT-2 stores its matrices transposed.
_BY_COLUMNS = re.compile(r"o_proj|down_proj|c_attn|c_fc")


def llama_layer() -> Tensors:
    hidden, inner, keys = 4096, 14336, 1024
    shapes = {
        "q_proj": (hidden, hidden),
        "k_proj": (keys, hidden),
        "v_proj": (keys, hidden),
        "o_proj": (hidden, hidden),
        "gate_proj": (inner, hidden),
        "up_proj": (inner, hidden),
        "down_proj": (hidden, inner),
        "input_norm": (hidden,),
        "attention_norm": (hidden,),
    }
    torch.manual_seed(0)
    return {name: (0.02 * torch.randn(shape)).bfloat16() for name, shape in shapes.items()}


def tiny(count: int = 10_000) -> Tensors:
    torch.manual_seed(0)
    return {f"t{number}": torch.randn(256) for number in range(count)}


WORKLOADS: dict[str, Callable[[], Tensors]] = {
    "SmolLM2": lambda: weights(SMOLLM2),
    "GPT-2": lambda: weights(GPT2),
    "Llama-layer": llama_layer,
    "tiny": tiny,
}


def split_axis(name: str, ndim: int) -> int | None:
    return int(bool(_BY_COLUMNS.search(name))) if ndim == 2 else None


def share(name: str, shape: tuple[int, ...]) -> tuple[slice, ...]:
    """Give the rank's part of a matrix, or all of anything else."""
    box = [slice(0, length) for length in shape]
    if (axis := split_axis(name, len(shape))) is not None:
        size = -(-shape[axis] // WORLD_SIZE)
        box[axis] = slice(RANK * size, (RANK + 1) * size)
    return tuple(box)
