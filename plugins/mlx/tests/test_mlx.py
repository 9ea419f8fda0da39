import subprocess
import sys

import ml_dtypes
import mlx.core as mx
import numpy as np
import pytest
import torch
from mlx import nn, optimizers
from mlx.utils import tree_flatten
from tensorstore_py_mlx import MlxBackend

import tensorstore_py as tsp
from tensorstore_py.testing import BackendSuite

DTYPES = {
    name.rstrip("_"): dtype for name, dtype in vars(mx).items() if isinstance(dtype, mx.Dtype)
}
every_dtype = pytest.mark.parametrize("name", sorted(DTYPES))


class TestConformance(BackendSuite):
    @pytest.fixture
    def backend(self):
        return MlxBackend()


def random_bits(shape, name):
    dtype = np.dtype(ml_dtypes.bfloat16 if name == "bfloat16" else name)
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(0).integers(0, 2 if name == "bool" else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


def bits_of(array):
    return np.array(array.view(mx.uint16) if array.dtype == mx.bfloat16 else array).tobytes()


def contents(tree):
    return {name: bits_of(array) for name, array in tree_flatten(tree)}


@every_dtype
def test_bits_survive_loading_filling_and_saving(tmp_path, name):
    arrays = [random_bits(shape, name) for shape in [(), (0, 3), (67, 45)]]
    tsp.save(arrays, tmp_path / "numpy")
    filled = [mx.zeros(array.shape, DTYPES[name]) for array in arrays]
    tsp.load_into(filled, tmp_path / "numpy")
    tsp.save(tsp.load(tmp_path / "numpy", backend="mlx"), tmp_path / "mlx")
    for tensors in (filled, tsp.load(tmp_path / "mlx")):
        for tensor, array in zip(tensors, arrays, strict=True):
            assert (tensor.shape, tensor.dtype) == (array.shape, DTYPES[name])
            assert bits_of(tensor) == array.tobytes()


@every_dtype
def test_torch_and_mlx_exchange_bits(tmp_path, name):
    array = random_bits((9, 8), name)
    original = torch.from_numpy(array.view(np.uint8)).view(getattr(torch, name))
    tsp.save(original, tmp_path / "torch")
    tensor = tsp.load(tmp_path / "torch", backend="mlx")
    assert (tensor.dtype, bits_of(tensor)) == (DTYPES[name], array.tobytes())
    tsp.save(tensor, tmp_path / "mlx")
    back = tsp.load(tmp_path / "mlx", backend="torch")
    assert back.dtype == original.dtype
    assert torch.equal(back.view(torch.uint8), original.view(torch.uint8))


@pytest.mark.parametrize("dtype", [mx.float32, mx.bfloat16], ids=str)
def test_lazy_and_strided_arrays(tmp_path, dtype):
    def views():
        base = mx.random.normal((1500, 1100), key=mx.random.key(0)).astype(dtype)
        return [base + 1, base.T, base[::-2, 3::5], mx.broadcast_to(base[0], (4, 1100))]

    tsp.save(views(), tmp_path)
    assert contents(tsp.load(tmp_path)) == contents(views())


@pytest.mark.parametrize("dtype", [np.complex128, ml_dtypes.float8_e4m3fn])
def test_a_dtype_that_mlx_lacks_is_refused(tmp_path, dtype):
    tsp.save({"w": np.ones(3, dtype)}, tmp_path)
    with pytest.raises(tsp.TensorStoreError, match=f"mlx has no dtype {np.dtype(dtype)}"):
        tsp.load(tmp_path, backend="mlx")


def test_filling_an_array_leaves_those_made_from_it(tmp_path):
    target = mx.zeros(4)
    copy, pending = mx.array(target), target + 2
    tsp.save({"w": mx.ones(4)}, tmp_path)
    tsp.load_into({"w": target}, tmp_path)
    assert [each.tolist() for each in (target, copy, pending)] == [[1] * 4, [0] * 4, [2] * 4]


def trainer(seed, width=8):
    mx.random.seed(seed)
    model = nn.Sequential(nn.Linear(4, width), nn.BatchNorm(width), nn.ReLU(), nn.Linear(width, 2))
    return {"model": model, "optimizer": optimizers.Adam(optimizers.cosine_decay(0.1, 10))}


def train(model, optimizer):
    inputs = mx.random.normal((16, 4), key=mx.random.key(7))
    for _ in range(3):
        _, gradients = nn.value_and_grad(model, lambda: mx.square(model(inputs) - 1).mean())()
        optimizer.update(model, gradients)
    return contents([model.parameters(), optimizer.state])


def test_training_resumes_exactly(tmp_path):
    first, second = trainer(seed=0), trainer(seed=1)
    saved = train(**first)
    tsp.save(first, tmp_path)
    tsp.load_into(second, tmp_path)
    assert contents([second["model"].parameters(), second["optimizer"].state]) == saved
    assert train(**second) == train(**first)


def test_a_module_that_does_not_fit_is_unchanged(tmp_path):
    tsp.save(trainer(seed=0)["model"], tmp_path)
    model = trainer(seed=1, width=9)["model"]
    before = contents(model.parameters())
    with pytest.raises(tsp.MismatchError, match=r"layers\.0\.weight"):
        tsp.load_into(model, tmp_path)
    assert contents(model.parameters()) == before


def test_a_module_takes_the_weights_of_a_torch_module(tmp_path):
    theirs = torch.nn.Sequential(torch.nn.Linear(4, 3), torch.nn.ReLU())
    ours = nn.Sequential(nn.Linear(4, 3), nn.ReLU())
    tsp.save(torch.nn.ModuleDict({"layers": theirs}), tmp_path)
    tsp.load_into(ours, tmp_path)
    assert ours.layers[0].weight.tolist() == theirs[0].weight.tolist()


def test_numpy_work_does_not_import_mlx():
    script = """
import sys, numpy, tensorstore_py as tsp
tsp.save({"w": numpy.ones(3), "range": {1, 2}}, "memory://run")
tsp.load("memory://run")
assert "tensorstore_py_mlx" in sys.modules and "mlx.core" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)
