"""A thread that does the host's share of a step, while the main one keeps the GPU busy."""

from __future__ import annotations

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial

import torch

from colo_plugin.memory.device import Wait
from colo_plugin.memory.host import using_threads

STAGING_BYTES = 2**25  # for each of two buffers: long enough for PCIe's full rate, and soon filled


class HostWorker:
    """Runs tasks one at a time, in order. A task's error is raised by whoever waits for it."""

    def __init__(self, device: torch.device, num_threads: int) -> None:
        self.device = device
        self.num_threads = num_threads
        self.stream = torch.cuda.Stream(device)
        self._pool = ThreadPoolExecutor(1, thread_name_prefix="colo-host")
        self._unfinished: list[Future[None]] = []
        self._staging: list[torch.Tensor] = []

    def submit(self, task: Callable[[], None]) -> Wait:
        future = self._pool.submit(self._run, [task])
        self._unfinished.append(future)
        return future.result

    def _run(self, box: list[Callable[[], None]]) -> None:
        """The task's tensors are let go before its end is announced, so that their memory is free by then."""
        torch.cuda.set_device(self.device)  # each thread starts on the first GPU
        with torch.no_grad(), using_threads(self.num_threads):
            box.pop()()

    def finish(self) -> None:
        unfinished, self._unfinished = self._unfinished, []
        for future in unfinished:
            future.result()

    def start_adding(self, target: torch.Tensor, source: torch.Tensor) -> Wait:
        """Add a flat tensor on the GPU to one on the host."""
        is_written = torch.cuda.current_stream(self.device).record_event()
        return self.submit(partial(self._add, target, source, is_written))

    def _add(self, target: torch.Tensor, source: torch.Tensor, is_written: torch.cuda.Event) -> None:
        """One piece is added while the next comes down."""
        size = min(source.nbytes, STAGING_BYTES)
        if not self._staging or len(self._staging[0]) < size:
            self._staging = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        length = size // source.itemsize
        sources = source.split(length)

        def download(index: int) -> tuple[torch.Tensor, torch.cuda.Event]:
            staged = self._staging[index % 2][: sources[index].nbytes].view(source.dtype)
            with torch.cuda.stream(self.stream):
                staged.copy_(sources[index], non_blocking=True)
            return staged, self.stream.record_event()

        self.stream.wait_event(is_written)
        following = download(0)
        for index, total in enumerate(target.split(length)):
            staged, has_arrived = following
            if index + 1 < len(sources):
                following = download(index + 1)
            has_arrived.synchronize()
            total.add_(staged)
