"""Compiles kernels side by side, ahead of their first launch.

Threads are enough, because Triton holds the GIL for only about a sixth of a compile.
"""

import os
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import torch
import triton
from torch import Tensor
from tqdm import tqdm

from ...._torch import tree_map_only
from .launch import INTERPRETED, diverted

MOST_THREADS = 8


def compile_kernel(kernel: Any, args: Any, options: dict[str, Any], device: int) -> None:
    with torch.cuda.device(device):
        compiled = kernel.warmup(*args, grid=(1,), **options)
    # Triton 3.6 builds a launcher with the C compiler for each signature, and caches that too.
    triton.runtime.driver.active.launcher_cls(compiled.src, compiled.metadata)


class Compiler:
    """A kernel that fails here is left for its first launch, which raises the error."""

    def __init__(self) -> None:
        self.pool = ThreadPoolExecutor(min(MOST_THREADS, len(os.sched_getaffinity(0))))
        self.lock, self.jobs = threading.Lock(), list[Future[None]]()
        self.bar: tqdm[Any] | None = None
        # `atexit` would come too late: by then Python has waited for the whole queue.
        stop = threading._register_atexit  # type: ignore[attr-defined]
        stop(self.pool.shutdown, wait=False, cancel_futures=True)

    def start(self, works: Iterable[Callable[[], object]]) -> bool:
        """Compile what `works` would launch, and launch nothing. False if there is no need."""
        if INTERPRETED:
            return False
        token = diverted.set(self.submit)
        try:
            for work in works:
                work()
        finally:
            diverted.reset(token)
        return True

    def submit(self, kernel: Any, args: Any, options: dict[str, Any]) -> None:
        # Stand-ins, so that the queue holds no memory.
        blanks = tree_map_only(Tensor, lambda t: torch.empty(0, dtype=t.dtype, device="meta"), args)
        with self.lock:
            if self.bar is None:
                title = "dudley_fast is compiling GPU kernels, which later runs reuse"
                self.bar = tqdm(desc=title, total=0, unit="kernel", delay=2, mininterval=1)
            self.bar.total = len(self.jobs) + 1
            job = self.pool.submit(compile_kernel, kernel, blanks, options, args[0].get_device())
            self.jobs.append(job)
        job.add_done_callback(self.count)

    def count(self, job: Future[None]) -> None:
        with self.lock:
            if self.bar is not None:
                self.bar.update()

    def finish(self) -> None:
        wait(list(self.jobs))
        with self.lock:
            if self.bar is not None:
                self.bar.update(len(self.jobs) - self.bar.n)  # callbacks may lag behind `wait`
                self.bar.close()
            self.bar, self.jobs = None, []
