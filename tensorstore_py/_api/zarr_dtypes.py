"""Teaches an older zarr-python the dtypes that a newer one finds by itself."""

from tensorstore_py._errors import MissingDependencyError


def register_zarr_dtypes() -> None:
    """Let zarr-python open bfloat16 and float8 arrays. From zarr 3.4.1 on it needs no call.

    A dtype that zarr already knows is left as it is.
    """
    try:
        from tensorstore_py import _zarr_dtypes  # noqa: PLC0415 - imports zarr
    except ImportError as error:
        raise MissingDependencyError(
            f"register_zarr_dtypes() needs zarr 3.1 or newer ({error}): pip install 'zarr>=3.1'"
        ) from error
    _zarr_dtypes.register()
