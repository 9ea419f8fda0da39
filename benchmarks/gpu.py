"""Saves CUDA tensors to memory-backed files and loads them back, beside safetensors and DCP."""

import argparse
import shutil
import tempfile
from functools import partial

import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file, save_file

import tensorstore_py as tsp
from benchmarks.measuring import Job, heading, medians, row
from benchmarks.workloads import llama_layer


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", default="/dev/shm")
    parser.add_argument("--layers", type=int, default=10)
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    device, layer = arguments.device, llama_layer()
    tensors = {
        f"{n}.{name}": each.to(device, copy=True)
        for n in range(arguments.layers)
        for name, each in layer.items()
    }
    gigabytes = sum(each.nbytes for each in tensors.values()) / 1e9

    def finished(job: Job) -> object:
        result = job()
        if device != "cpu":
            torch.cuda.synchronize()
        return result

    with tempfile.TemporaryDirectory(dir=arguments.folder) as top:
        saves = {
            "ours": lambda: tsp.save(tensors, f"{top}/ours", durable=False),
            "safetensors": lambda: save_file(tensors, f"{top}/model.safetensors"),
            "DCP": lambda: dcp.save(tensors, checkpoint_id=f"{top}/DCP"),
        }
        loads = {
            "ours": lambda: tsp.load(f"{top}/ours", device=device),
            "safetensors": lambda: load_file(f"{top}/model.safetensors", device),
        }
        saved = medians(saves, 3, lambda name: shutil.rmtree(f"{top}/{name}", ignore_errors=True))
        loaded = medians({name: partial(finished, job) for name, job in loads.items()}, 3)
        if not all(torch.equal(each, tensors[name]) for name, each in loads["ours"]().items()):
            raise SystemExit("the tensors did not come back")
    heading("Job", "Library", "GB/s")
    for job, found in {"save": saved, "load": loaded}.items():
        for name, each in found.items():
            row(job, name, f"{gigabytes / each.seconds:.1f}")


if __name__ == "__main__":
    main()
