"""Runs a function on real ranks, on loopback, in processes that last from test to test.

The function must be importable, so at the top of its module. It finds its framework's group ready.
Results and errors come back pickled.
"""

import multiprocessing
import os
import pickle
import tempfile
import traceback
from datetime import timedelta
from functools import partial

from tests.support.processes import free_port

_GROUP_SECONDS = 120
_ANSWER_SECONDS = 240
_ENVIRONMENT = {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}


class Died(Exception):
    """The outcome of a rank whose process ended."""


class _Ranks:
    def __init__(self):
        self._workers = {}

    def run(self, size, function, *args):
        """Give each rank's result of `function(*args)`, or raise the first rank's error."""
        outcomes = self.outcomes(size, function, *args)
        for outcome in outcomes:
            if isinstance(outcome, BaseException):
                raise outcome
        return outcomes

    def close(self):
        while self._workers:
            self._workers.popitem()[1].stop()

    def _call(self, calls):
        """Make one call on each of the first workers, at once."""
        for rank in range(len(calls)):
            if rank not in self._workers or not self._workers[rank].is_alive():
                self._workers[rank] = _Worker()
        try:
            for rank, call in enumerate(calls):
                self._workers[rank].ask(call)
            return [self._workers[rank].answer() for rank in range(len(calls))]
        except BaseException:
            self.close()
            raise


class TorchRanks(_Ranks):
    """Each call gets a new gloo world of its own size."""

    def outcomes(self, size, function, *args):
        """Give what each rank returned or raised."""
        self._call([partial(_warm_up, function)] * size)
        with tempfile.TemporaryDirectory() as folder:
            self._call([partial(_join, folder, rank, size) for rank in range(size)])
            outcomes = self._call([partial(function, *args)] * size)
            for worker in list(self._workers.values())[:size]:
                if worker.is_alive():
                    worker.ask(_leave)
                    worker.answer()
        return outcomes


class JaxRanks(_Ranks):
    """Processes of one `jax.distributed` job, with two CPU devices each."""

    def outcomes(self, size, function, *args):
        """Give what each process returned or raised. A change of size starts a new job."""
        if len(self._workers) != size or not all(w.is_alive() for w in self._workers.values()):
            self.close()
            port = free_port()
            for error in self._call([partial(_join_jax, port, rank, size) for rank in range(size)]):
                assert error is None, error
        return self._call([partial(function, *args)] * size)


class _Worker:
    def __init__(self):
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self.is_alive = self._process.is_alive

    def ask(self, call):
        self._pipe.send_bytes(pickle.dumps(call))

    def answer(self):
        if not self._pipe.poll(_ANSWER_SECONDS):
            raise TimeoutError("a rank hangs")
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError):
            self.stop()
            return Died(self._process.exitcode)

    def stop(self):
        self._process.kill()
        self._process.join()


def _serve(pipe):
    os.environ.update(_ENVIRONMENT)
    while True:
        try:
            call = pipe.recv_bytes()
        except EOFError:
            os._exit(0)
        pipe.send_bytes(_outcome(call))


def _outcome(call):
    # Plain pickle, since that of multiprocessing would share torch's memory and not copy it.
    try:
        return pickle.dumps(pickle.loads(call)())
    except BaseException as error:
        error.add_note(traceback.format_exc())
        try:
            pickle.loads(data := pickle.dumps(error))
        except Exception:
            return pickle.dumps(RuntimeError(error.__notes__[-1]))
        return data


def _warm_up(_function):
    """Import torch and, by unpickling it, the function's module, before the timeout counts."""
    import torch.distributed  # noqa: F401


def _join(folder, rank, size):
    import torch.distributed as dist

    store = dist.FileStore(f"{folder}/store", size)
    limit = timedelta(seconds=_GROUP_SECONDS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=size, timeout=limit)


def _leave():
    import torch.distributed as dist

    if dist.is_initialized():
        dist.destroy_process_group()


def _join_jax(port, rank, size):
    import jax
    from jax._src.lib import _jax

    # Left alone, JAX's collectives listen on the address of the host's name.
    _jax.make_gloo_tcp_collectives = partial(_jax.make_gloo_tcp_collectives, hostname="127.0.0.1")
    jax.config.update("jax_num_cpu_devices", 2)
    address = f"127.0.0.1:{port}"
    jax.distributed.initialize(
        address, size, rank, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    jax.devices()
