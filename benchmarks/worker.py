"""One contender's client. It reads a JSON request on each line, and answers on one.

It imports nothing of outboard's but `rgpu`, so that it also runs in the peer's environment.
"""

import gc
import json
import os
import sys
import time
from typing import Any

import torch
from workloads import WORKLOADS, Step

TRANSFER_BYTES = 256 << 20


class Worker:
    def __init__(self, device: str) -> None:
        self.device = device
        self.step: Step | None = None
        self.stats: Any = dict
        if device == "rgpu" or os.environ.get("RGPU_OPSERVER"):
            import rgpu

            self.stats = getattr(rgpu, "stats", dict)
        torch.backends.cudnn.allow_tf32 = False

    def build(self, name: str) -> float:
        """Warm up, and return the result so far, which must be the same for every contender."""
        self.step = None
        if self.device == "rgpu" and torch.rgpu.is_initialized() and not torch.rgpu.is_available():
            __import__("rgpu").reset()  # An earlier row has lost the session.
        gc.collect()
        torch.manual_seed(0)
        self.step = WORKLOADS[name].build(self.device)
        return [float(self.step().detach().cpu().sum()) for _ in range(3)][-1]

    def sample(self, steps: int) -> dict[str, float]:
        """Time the steps until the device has finished them, and return figures for one step."""
        assert self.step is not None
        before, cpu_start, start = dict(self.stats()), time.process_time(), time.perf_counter()
        own_start = time.thread_time()
        for _ in range(steps):
            result = self.step()
        queueing = time.thread_time() - own_start
        after = dict(self.stats())
        result.detach().clone().cpu()  # A new operation, so it runs after all the others.
        totals = {"seconds": time.perf_counter() - start, "cpu": time.process_time() - cpu_start}
        totals["queueing"] = queueing
        totals |= {key: after[key] - before[key] for key in after if type(after[key]) is int}
        return {key: total / steps for key, total in totals.items()}

    def process(self) -> int:
        return os.getpid()

    def peak_bytes(self) -> int:
        """Return the most that the GPU holds during one more step."""
        api = torch.get_device_module(self.device)
        api.reset_peak_memory_stats()
        self.sample(1)
        return api.max_memory_allocated()

    def transfer(self) -> dict[str, float]:
        data = torch.empty(TRANSFER_BYTES // 4).uniform_()
        start = time.perf_counter()
        there = data.to(self.device, copy=True)
        there[-1].item()
        middle = time.perf_counter()
        back = there.to("cpu", copy=True)
        end = time.perf_counter()
        if not torch.equal(data, back):
            raise AssertionError("the data came back changed")
        return {"upload": middle - start, "download": end - middle}


def serve(worker: object) -> None:
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        try:
            answer = {"value": getattr(worker, method)(*arguments)}
        except Exception as error:
            answer = {"error": f"{type(error).__name__}: {error}"[:300]}
        print(json.dumps(answer), flush=True)


if __name__ == "__main__":
    serve(Worker(sys.argv[1]))
