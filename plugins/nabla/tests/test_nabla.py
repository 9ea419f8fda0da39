import ml_dtypes
import nabla as nb
import numpy as np
import pytest
from max.dtype import DType
from tensorstore_py_nabla import NablaBackend

import tensorstore_py as tsp
from tensorstore_py.testing import BackendSuite

NUMPY_DTYPES = [np.dtype(code) for code in "?bBhHiIlLefd"]
ML_DTYPES = [np.dtype(ml_dtypes.bfloat16)] + [
    np.dtype(getattr(ml_dtypes, f"float8_{kind}"))
    for kind in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
]


class TestConformance(BackendSuite):
    @pytest.fixture
    def backend(self):
        return NablaBackend()


def random_bits(shape, dtype):
    size = int(np.prod(shape)) * dtype.itemsize
    bits = np.random.default_rng(0).integers(0, 2 if dtype.kind == "b" else 256, size, np.uint8)
    return bits.view(dtype).reshape(shape)


@pytest.mark.parametrize("dtype", NUMPY_DTYPES + ML_DTYPES, ids=str)
@pytest.mark.parametrize("shape", [(), (0, 3), (67, 45)], ids=str)
def test_numpy_and_nabla_exchange_bits(tmp_path, dtype, shape):
    array = random_bits(shape, dtype)
    tsp.save(array, tmp_path / "numpy")
    tensor = tsp.load(tmp_path / "numpy", backend="nabla")
    assert (tuple(map(int, tensor.shape)), tensor.dtype) == (shape, getattr(DType, dtype.name))
    tsp.save(tensor, tmp_path / "nabla")
    back = tsp.load(tmp_path / "nabla", backend="numpy")
    assert (back.shape, back.dtype, back.tobytes()) == (shape, dtype, array.tobytes())


@pytest.mark.parametrize("dtype", NUMPY_DTYPES, ids=str)
def test_tensors_that_nabla_made_come_back(tmp_path, dtype):
    array = random_bits((9, 8), dtype)
    tsp.save({"w": nb.Tensor.from_dlpack(array)}, tmp_path)
    assert tsp.load(tmp_path)["w"].to_numpy().tobytes() == array.tobytes()


def test_a_dtype_that_nabla_lacks_is_refused(tmp_path):
    tsp.save({"w": np.ones(3, np.complex64)}, tmp_path)
    with pytest.raises(tsp.TensorStoreError, match="nabla has no dtype complex64"):
        tsp.load(tmp_path, backend="nabla")


class Layer(nb.nn.Module):
    def __init__(self, value):
        super().__init__()
        self.weight = nb.Tensor.from_dlpack(np.full(3, value, np.float32)).requires_grad_()
        self.count = nb.Tensor.from_dlpack(np.full(1, value, np.int32))


WEIGHT, COUNT = np.full(3, 7, np.float32), np.full(1, 7, np.int32)


@pytest.mark.parametrize("saved", [Layer(7), {"weight": WEIGHT, "count": COUNT}])
def test_a_module_is_loaded_and_keeps_its_parameters(tmp_path, saved):
    tsp.save(saved, tmp_path)
    layer = Layer(0)
    tsp.load_into(layer, tmp_path)
    assert (layer.weight.tolist(), layer.count.tolist()) == ([7, 7, 7], [7])
    assert [name for name, _ in layer.named_parameters()] == ["weight"]


@pytest.mark.parametrize(
    ("saved", "problem"),
    [
        ({"weight": WEIGHT[:2], "count": COUNT}, r"float32 \(2,\)"),
        ({"weight": WEIGHT.astype(np.float16), "count": COUNT}, "float16"),
        ({"weight": WEIGHT}, "'count' is not stored"),
        ({"weight": WEIGHT, "count": 7}, "not stored as a tensor"),
        ({"weight": WEIGHT, "count": COUNT, "bias": WEIGHT}, "no 'bias'"),
    ],
)
def test_a_module_that_does_not_fit_is_unchanged(tmp_path, saved, problem):
    tsp.save(saved, tmp_path)
    layer = Layer(0)
    with pytest.raises(tsp.MismatchError, match=problem):
        tsp.load_into(layer, tmp_path)
    assert layer.weight.tolist() == [0, 0, 0]
