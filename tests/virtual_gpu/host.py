"""The host: its threads' clocks, the cost of its own tensor work, and what a dry run reports of the machine."""

import _posixshmem
import builtins
import collections
import concurrent.futures
import errno
import functools
import io
import os
import queue
import threading
from collections.abc import Callable

import psutil
import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.utils._python_dispatch import TorchDispatchMode

from . import streams
from .kernels import bytes_of, shapes_of, signature, swap
from .native import accounts, library
from .state import BLANK_FLOATS, is_blank, run, tensors_in

FILLING = {"zeros", "ones", "full", "rand", "randn"}
FREE = {"empty_like", "new_empty", "new_empty_strided", "is_pinned", "resize_", "set_", "_unsafe_view", "lift_fresh"}
threads_for_all = int(os.environ.get("OMP_NUM_THREADS", 1))


def wrap(owner: object, name: str) -> Callable:
    """Replace a function with one that is given the original first."""

    def install(replacement: Callable) -> None:
        original = getattr(owner, name)

        @functools.wraps(original)
        def call(*args: object, **kwargs: object) -> object:
            return replacement(original, *args, **kwargs)

        setattr(owner, name, call)

    return install


# ---- Tensor work


def get_num_threads() -> int:
    """As with OpenMP, a thread keeps the number that it first saw, unless it sets one itself."""
    return vars(streams.local).setdefault("threads", threads_for_all)


def set_num_threads(count: int) -> None:
    global threads_for_all
    threads_for_all = streams.local.threads = count


def charge(name: str, bytes_moved: int) -> None:
    """Host kernels are bound by memory. The ranks of a machine get equal shares of its cores and its bandwidth."""
    machine = run.machine
    clock = streams.host()
    ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    cap = min(machine.host_bytes, machine.cores * machine.core_bytes) / ranks
    seconds = bytes_moved / min(get_num_threads() * machine.core_bytes, cap)
    clock.time = max(clock.time + seconds, streams.HOST_MEMORY.book(clock.time, bytes_moved / cap))
    run.seconds[f"host {name}"] += seconds


class HostWatch(TorchDispatchMode):
    supports_higher_order_operators = True

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) or not isinstance(op, OpOverload):
            return op(*args, **kwargs)
        if any(kind.__torch_dispatch__ is not Tensor.__torch_dispatch__ for kind in types):
            return NotImplemented
        is_on_device = args and isinstance(args[0], Tensor) and not args[0].is_cpu
        if is_on_device or op.namespace != "aten" or op.is_view:
            return op(*args, **kwargs)
        tensors = tensors_in([args, list(kwargs.values())])
        if not all(tensor.is_cpu for tensor in tensors) or (kwargs.get("device") or torch.device("cpu")).type != "cpu":
            return op(*args, **kwargs)
        return on_the_host(op, args, kwargs, tensors)


def on_the_host(op: Callable, args: tuple, kwargs: dict, tensors: list[Tensor]) -> object:
    name, names, _, written_names = signature(op)
    if name in FREE:
        return op(*args, **kwargs)
    given = dict(zip(names, args, strict=False)) | kwargs
    written = tensors_in(given.get(key) for key in written_names)
    if not run.is_dry:
        streams.use_on_host(name, tensors, written)
        return op(*args, **kwargs)
    is_large_fill = name in FILLING and torch.Size(given["size"]).numel() >= BLANK_FLOATS
    if is_large_fill and (kwargs.get("dtype") or torch.float32).is_floating_point:
        result = torch.empty(given["size"], dtype=kwargs.get("dtype"), pin_memory=bool(kwargs.get("pin_memory")))
    elif not any(map(is_blank, tensors)):
        return op(*args, **kwargs)
    elif written:
        result = (written[0] if len(written) == 1 else tuple(written)) if op._schema.returns else None
    elif name == "_pin_memory":
        result = torch.empty_like(args[0], pin_memory=True)
    else:
        is_pinned = bool(kwargs.get("pin_memory"))
        shapes = shapes_of(op, args, {key: value for key, value in kwargs.items() if key != "pin_memory"})
        result = swap(shapes, lambda t: torch.empty_strided(t.shape, t.stride(), dtype=t.dtype, pin_memory=is_pinned))
    only_writes = name in ("copy_", "zero_", "fill_", "_foreach_copy_", "zeros_like", "new_zeros")
    reads = tensors_in(value for key, value in given.items() if key != "out" and not (only_writes and key == "self"))
    streams.pay_for_allocations()
    charge(name, sum(map(bytes_of, reads + (written or tensors_in([result])))))
    return result


# ---- Threads. Each has a clock, and a message between two carries the sender's.


def stamp() -> streams.Event:
    return streams.Event().record(streams.host())


def watch_threads() -> None:
    HostWatch().__enter__()

    @wrap(threading.Thread, "start")
    def start(original: Callable, thread: threading.Thread) -> None:
        body = thread.run
        thread.clock = streams.Clock(f"the host's thread {thread.name}")
        thread.clock.follow(streams.host())

        def watched() -> None:
            streams.local.clock = thread.clock
            # The mode's own __enter__ and __exit__ keep flags that are shared by all threads.
            torch._C._push_on_torch_dispatch_stack(HostWatch())
            try:
                body()
            finally:
                torch._C._pop_torch_dispatch_stack(None)

        thread.run = watched
        original(thread)

    @wrap(threading.Thread, "join")
    def join(original: Callable, thread: threading.Thread, timeout: float | None = None) -> None:
        original(thread, timeout)
        if hasattr(thread, "clock") and not thread.is_alive():
            streams.host().follow(thread.clock)

    carry_time(threading.Event, ["set"], ["wait"])
    carry_time(concurrent.futures.Future, ["set_result", "set_exception"], ["result", "exception"])
    carry_time(queue.Queue, ["task_done"], ["join"])
    carry_time(queue.Queue, ["_put"], ["_get"], in_turn=True)
    carry_time(threading.Semaphore, ["release"], ["acquire", "__enter__"], in_turn=True)
    queue.SimpleQueue = queue.Queue  # it is written in C
    wrap(concurrent.futures.ThreadPoolExecutor, "submit")(submit)

    @wrap(concurrent.futures, "wait")
    def wait(original: Callable, *args: object, **kwargs: object) -> object:
        futures = original(*args, **kwargs)
        for future in futures.done:
            if not future.cancelled():
                future.exception()
        return futures


def submit(original: Callable, pool: concurrent.futures.Executor, task: Callable, /, *args, **kwargs) -> object:
    """A task goes to the worker that is free first in simulated time, whichever thread really runs it."""
    if not hasattr(pool, "clocks"):
        pool.clocks = [streams.Clock("a thread of a pool") for _ in range(pool._max_workers)]
        pool._idle_semaphore.stamps_release = collections.deque(maxlen=0)
        pool._work_queue.stamps__put = collections.deque(maxlen=0)
        pool.choosing = threading.Lock()
    submitted = stamp()

    def timed() -> object:
        with pool.choosing:
            clock = min(pool.clocks, key=lambda idle: idle.time)
            pool.clocks.remove(clock)
        clock.follow(submitted)
        streams.local.clock = clock
        try:
            return task(*args, **kwargs)
        finally:
            # The future is stamped after this, when another task may already have moved the worker's clock.
            streams.local.clock = ended = streams.Clock(clock.name)
            ended.seen.clear()
            ended.follow(clock)
            threading.current_thread().clock.follow(clock)
            pool.clocks.append(clock)

    return original(pool, timed)


def carry_time(kind: type, senders: list[str], receivers: list[str], in_turn: bool = False) -> None:
    """A receiver follows every sender so far or, `in_turn`, the one whose message it takes."""
    slot = f"stamps_{senders[0]}"

    def send(original: Callable, carrier: object, *args: object, **kwargs: object) -> object:
        vars(carrier).setdefault(slot, collections.deque(maxlen=None if in_turn else 64)).append(stamp())
        return original(carrier, *args, **kwargs)

    def receive(original: Callable, carrier: object, *args: object, **kwargs: object) -> object:
        result = original(carrier, *args, **kwargs)
        stamps = vars(carrier).get(slot)
        is_refused = result is False and kind in (threading.Event, threading.Semaphore)
        if stamps and not is_refused:
            for sent in [stamps.popleft()] if in_turn else list(stamps):
                streams.host().follow(sent)
        return result

    for name in senders:
        wrap(kind, name)(send)
    for name in receivers:
        wrap(kind, name)(receive)


# ---- The machine of a dry run


def refuse_shared_memory(original: Callable, path: object, *args: object, **kwargs: object) -> object:
    if not isinstance(path, int) and os.fsdecode(path).startswith("/dev/shm"):
        no_shared_memory(path)
    return original(path, *args, **kwargs)


def no_shared_memory(path: object, *args: object, **kwargs: object) -> None:
    raise OSError(errno.EROFS, "A dry run has no shared memory", path)


def become_virtual_machine() -> None:
    global threads_for_all
    machine = run.machine
    library.take_over_host_memory()
    threads_for_all = int(os.environ.get("OMP_NUM_THREADS", machine.cores))
    torch.get_num_threads = get_num_threads
    torch.set_num_threads = set_num_threads
    os.cpu_count = lambda: machine.cores
    os.sched_getaffinity = lambda pid: set(range(machine.cores))
    os.sched_setaffinity = lambda pid, cores: None
    psutil.cpu_count = lambda logical=True: machine.cores

    @wrap(psutil, "virtual_memory")
    def virtual_memory(original: Callable) -> object:
        free = machine.host_memory - accounts.host * int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        return original()._replace(total=machine.host_memory, available=free, free=free)

    # What goes through shared memory would escape the clock, and would wait for ranks that do not exist.
    for owner, name in [(os, "open"), (os, "mkdir"), (io, "open"), (builtins, "open")]:
        wrap(owner, name)(refuse_shared_memory)
    _posixshmem.shm_open = no_shared_memory

    @wrap(Tensor, "numpy")
    def numpy(original: Callable, tensor: Tensor, **options: object) -> object:
        """Outside torch nothing can be skipped, and a checksum of many GiB of nothing would take minutes."""
        return original(tensor.flatten()[:1024] if is_blank(tensor) else tensor, **options)
