"""The other ways in which the tests reach a server: docker/compose.yaml relies on the first."""

import shutil

import pytest

from tests.support import gcs as gcs_support
from tests.support import s3 as s3_support
from tests.support.places import Place
from tests.support.states import state, steps


@pytest.fixture
def nothing_installed(s3, gcs, monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda name: None)
    monkeypatch.setattr(s3_support, "_minio_from_conda_forge", lambda: None)
    monkeypatch.delenv(s3_support.ENDPOINT_SETTING, raising=False)


def round_trip(protocol, server):
    place = Place(f"{protocol}://{server.new_bucket()}/checkpoint", server.options)
    place.save(state(1))
    assert steps(place) == [1]


@pytest.mark.usefixtures("nothing_installed")
def test_servers_that_run_elsewhere(s3, gcs, monkeypatch):
    monkeypatch.setenv(s3_support.ENDPOINT_SETTING, s3.endpoint)
    monkeypatch.setenv(gcs_support.ENDPOINT_SETTING, gcs.endpoint)
    with s3_support.s3_server() as found_s3, gcs_support.gcs_server() as found_gcs:
        assert (found_s3.endpoint, found_gcs.endpoint) == (s3.endpoint, gcs.endpoint)
        round_trip("s3", found_s3)
        round_trip("gs", found_gcs)


@pytest.mark.usefixtures("nothing_installed")
def test_moto_stands_in_except_under_ci(monkeypatch):
    monkeypatch.setattr(s3_support, "IN_CI", True)
    with pytest.raises(RuntimeError, match="CI needs MinIO"), s3_support.s3_server():
        pass
    monkeypatch.setattr(s3_support, "IN_CI", False)
    with s3_support.s3_server() as server:
        assert server.kind == "moto"
        round_trip("s3", server)
