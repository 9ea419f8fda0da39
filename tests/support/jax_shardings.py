"""Checks shardings over four CPU devices. It runs as a program, given a URL to save to."""

import sys

import jax
import numpy as np
import pytest

import tensorstore_py as tsp

VALUES = np.arange(48 * 20, dtype=np.float32).reshape(48, 20)


def assert_placed(array, sharding):
    assert array.sharding.is_equivalent_to(sharding, array.ndim)
    for shard in array.addressable_shards:
        np.testing.assert_array_equal(shard.data, VALUES[shard.index])


def check_round_trips(url, mesh):
    for spec in (jax.P(), jax.P("x"), jax.P(None, ("y", "x")), jax.P("x", "y")):
        sharding = jax.NamedSharding(mesh, spec)
        array = jax.device_put(VALUES, sharding)
        tsp.save({"w": array}, url, chunks=(7, 3), memory_budget=1 << 10)
        np.testing.assert_array_equal(tsp.load(url, backend="numpy")["w"], VALUES)
        struct = jax.ShapeDtypeStruct(VALUES.shape, VALUES.dtype, sharding=sharding)
        for like in ({"w": array}, {"w": struct}, {"w": sharding}, sharding):
            assert_placed(tsp.load(url, like=like)["w"], sharding)
        assert_placed(tsp.load(url, device=sharding)["w"], sharding)
        with jax.set_mesh(mesh):
            for like in (jax.eval_shape(lambda w: {"w": w}, array), {"w": spec}):
                assert_placed(tsp.load(url, like=like)["w"], sharding)


def check_a_tie_follows_each_template(url, mesh):
    mirrored = jax.sharding.Mesh(mesh.devices[::-1], mesh.axis_names, axis_types=mesh.axis_types)
    shardings = [jax.NamedSharding(each, jax.P("x")) for each in (mesh, mirrored)]
    tsp.save([VALUES, VALUES], url)
    for array, sharding in zip(tsp.load(url, like=shardings), shardings, strict=True):
        assert_placed(array, sharding)


def check_keys(url, mesh):
    keys = jax.random.split(jax.random.key(3), 4)
    sharded = jax.device_put(keys, jax.NamedSharding(mesh, jax.P("x")))
    tsp.save(sharded, url)
    loaded = tsp.load(url, like=sharded)
    assert loaded.sharding.is_equivalent_to(sharded.sharding, 1)
    np.testing.assert_array_equal(jax.random.key_data(loaded), jax.random.key_data(keys))


def check_commitment(url):
    device = jax.devices()[2]
    tsp.save(VALUES, url)
    assert not tsp.load(url, backend="jax").committed
    assert tsp.load(url, backend="jax", device="cpu:2").devices() == {device}
    with jax.default_device(device):
        free = jax.device_put(VALUES)
    for like in (free, jax.device_put(VALUES, device)):
        loaded = tsp.load(url, like=like)
        assert (loaded.devices(), loaded.committed) == ({device}, like.committed)


def check_refusals(url, mesh):
    tsp.save({"w": VALUES[:3]}, url)
    for spec in (jax.P("x"), jax.P(None, None, "x")):
        with pytest.raises(tsp.TensorStoreError, match="'w'"):
            tsp.load(url, like=jax.NamedSharding(mesh, spec))


def main(url):
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 4)
    mesh = jax.make_mesh((2, 2), ("x", "y"))
    check_round_trips(url, mesh)
    check_a_tie_follows_each_template(url, mesh)
    check_keys(url, mesh)
    check_commitment(url)
    check_refusals(url, mesh)


if __name__ == "__main__":
    main(sys.argv[1])
