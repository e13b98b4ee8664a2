"""Moves saved tensors to the host and back. Only streams wait for the copies, never the host."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Callable

import torch

from colo_plugin.memory.device import Device, Place, Wait
from colo_plugin.memory.host_pool import HostPool, Lease
from colo_plugin.tensor.saved import require_unedited

_NUM_STEPS_TO_SETTLE = 2  # under `auto`, the warm-up offloads more than the next step


def is_dense(tensor: torch.Tensor) -> bool:
    """Whether its elements fill one run of memory, in any order."""
    return tensor.permute(sorted(range(tensor.dim()), key=tensor.stride, reverse=True)).is_contiguous()


class Saved:
    """One dense tensor, on the device, the host or both. Autograd holds it, so its memory goes with the graph."""

    def __init__(self, tensor: torch.Tensor, previous: weakref.ref[Saved] | None) -> None:
        self.shape = tensor.shape
        self.stride = tensor.stride()  # a compiled backward insists on it
        self.dtype = tensor.dtype
        self.nbytes = tensor.nbytes
        self.previous = previous  # backward is expected to ask for that one next
        self.flat: torch.Tensor | None = tensor.detach().as_strided((tensor.numel(),), (1,))
        self.lease: Lease | None = None
        self.version = tensor._version
        self.was_edited = False
        self.read_in: int | None = None  # autograd's number for the latest backward pass that did

    def check_version(self) -> None:
        self.was_edited |= self.flat is not None and self.flat._version != self.version


class Stash:
    """Holds the offloaded activations of all the models of a job.

    Every copy is ordered through the compute stream: it starts behind that stream's work, and that stream waits for it
    before either side is let go. So a block of either memory may be reused as soon as nothing refers to it.
    """

    def __init__(self, device: Device, is_on_demand: bool, agree: Callable[[int], int] = int) -> None:
        """With `is_on_demand`, tensors stay until the pager wants their room. `agree` takes the tp ranks' maximum."""
        self.device = device
        self.is_on_demand = is_on_demand
        self.agree = agree
        self.pool = HostPool(device)
        self.input_bytes = 0  # of the latest tensor
        self._resident: weakref.WeakValueDictionary[int, Saved] = weakref.WeakValueDictionary()  # the oldest first
        self._numbers = itertools.count()
        self._latest: weakref.ref[Saved] | None = None
        self._downloads: dict[Saved, list[Wait]] = {}
        self._uploads: dict[Saved, tuple[torch.Tensor, list[Wait]]] = {}
        self._sends_next = False
        self._num_steps = 0

    def save(self, tensor: torch.Tensor) -> Saved:
        saved = Saved(tensor, self._latest)
        self._latest = weakref.ref(saved)
        self.input_bytes = saved.nbytes
        if not self.is_on_demand:
            self.finish_downloads()  # they have had a layer's time
        if self._sends_next or not self.is_on_demand:
            self._download(saved)
        else:
            self._resident[next(self._numbers)] = saved
        return saved

    def restore(self, saved: Saved) -> torch.Tensor:
        """The host's copy stays, for a graph that is retained."""
        saved.check_version()
        require_unedited(saved.shape, saved.was_edited)
        saved.read_in = torch._C._current_graph_task_id()
        flat = self._finish_upload(saved) if saved.flat is None else saved.flat
        if not self.is_on_demand:
            self.finish_downloads()
        previous = saved.previous() if saved.previous else None
        if previous is not None and previous.flat is None and previous.read_in != saved.read_in:
            self._upload(previous)
        return flat.as_strided(saved.shape, saved.stride)

    def start_chain(self) -> None:
        """Backward will not go on from the next tensor to the latest, as between a pipeline's microbatches."""
        self._latest = None

    def finish_backward(self) -> None:
        """Drop what was prefetched and not asked for."""
        for saved in list(self._uploads):
            self._finish_upload(saved)

    def finish_step(self) -> None:
        self.finish_downloads()
        self._num_steps += 1
        if self.is_on_demand and self._num_steps == _NUM_STEPS_TO_SETTLE:
            self.pool.trim(self.pool.peak)
        self.pool.peak = 0

    # What the pager asks for

    def device_bytes(self) -> int:
        return sum(saved.nbytes for saved in (*self._resident.values(), *self._downloads))

    def start_downloads(self, nbytes: int) -> None:
        """Of the oldest tensors, until `nbytes` are on their way. If all would not do, of those to come as well."""
        missing = nbytes - sum(saved.nbytes for saved in self._downloads)
        oldest = list(self._resident.items())
        sizes_before = list(itertools.accumulate((saved.nbytes for _, saved in oldest), initial=0))
        count = sum(size < missing for size in sizes_before)
        if nbytes > 0:  # sequence parallelism knows a shard by its storage, so the tp ranks send the same ones
            count = self.agree(count)
        self._sends_next = count > len(oldest)
        for number, saved in oldest[:count]:
            del self._resident[number]
            self._download(saved)

    def finish_downloads(self) -> None:
        downloads, self._downloads = self._downloads, {}
        for saved, waits in downloads.items():
            for wait in waits:
                wait()
            saved.check_version()
            saved.flat = None

    def _download(self, saved: Saved) -> None:
        assert saved.flat is not None
        saved.lease = self.pool.lease(len(saved.flat), saved.dtype)
        pairs = saved.lease.pair_with(saved.flat)
        self._downloads[saved] = [self.device.copy_unseen(piece, part, Place.HOST) for piece, part in pairs]

    def _upload(self, saved: Saved) -> None:
        if saved not in self._uploads:
            assert saved.lease is not None
            flat = torch.empty(saved.shape.numel(), dtype=saved.dtype, device=self.device.torch_device)
            pairs = saved.lease.pair_with(flat)
            self._uploads[saved] = (flat, [self.device.copy_unseen(part, piece, Place.DEVICE) for piece, part in pairs])

    def _finish_upload(self, saved: Saved) -> torch.Tensor:
        self._upload(saved)
        flat, waits = self._uploads.pop(saved)
        for wait in waits:
            wait()
        return flat
