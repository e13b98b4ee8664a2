"""The functions of torch.cuda and torch.accelerator, which a CPU-only build has only as stubs."""

import contextlib
import os
import re
from collections.abc import Callable, Iterator
from types import SimpleNamespace

import torch

from . import costs, races, streams
from .kernels import generators
from .native import accounts, library
from .state import backstage, run

started_in: int | None = None
resize_host_storage = torch.UntypedStorage.resize_


def lazy_init() -> None:
    global started_in
    if started_in is None:
        started_in = os.getpid()
        torch.cuda._initialized = True
        library.start_device()
        accounts.limit = run.machine.memory - costs.CONTEXT_BYTES
        # The allocator reads these once, so a later change to the environment does nothing.
        set_allocator_settings(os.environ.get("PYTORCH_CUDA_ALLOC_CONF") or os.environ.get("PYTORCH_ALLOC_CONF", ""))
    if started_in != os.getpid():
        raise RuntimeError("Cannot re-initialize CUDA in forked subprocess.")


def set_allocator_settings(text: str) -> None:
    if setting := re.search(r"expandable_segments\s*:\s*(True|False)", text):
        accounts.is_expandable = setting[1] == "True"


def device_count() -> int:
    visible = os.environ.get("CUDA_VISIBLE_DEVICES")
    return run.gpus if visible is None else min(run.gpus, len([name for name in visible.split(",") if name]))


def index_of(device: object = None) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return library.get_device() if index is None else index


def current_device() -> int:
    lazy_init()
    return index_of()


def set_device(device: object) -> None:
    lazy_init()
    if index_of(device) >= device_count():
        raise RuntimeError("CUDA error: invalid device ordinal")
    library.set_device(index_of(device))


def exchange_device(index: int) -> int:
    before = index_of()
    library.set_device(index)
    return before if index >= 0 else -1


def properties(device: object = None) -> SimpleNamespace:
    lazy_init()
    major, minor = run.machine.capability
    return SimpleNamespace(
        name=f"Virtual {run.machine.name}",
        total_memory=run.machine.memory,
        major=major,
        minor=minor,
        multi_processor_count=132,
        memory_bus_width=5120,
        memory_clock_rate=int(run.machine.memory_bytes / 1280e3),
        uuid=f"GPU-{index_of(device)}",
    )


@contextlib.contextmanager
def on_stream(stream: streams.Stream | None) -> Iterator[None]:
    before = streams.current_stream()
    streams.set_stream(stream or before)
    try:
        yield
    finally:
        streams.set_stream(before)


def memory_stats(device: object = None) -> dict[str, int]:
    return {
        "allocated_bytes.all.current": accounts.used,
        "allocated_bytes.all.peak": accounts.peak_since_reset,
        "reserved_bytes.all.current": accounts.reserved,
        "reserved_bytes.all.peak": accounts.peak_reserved,
        "num_alloc_retries": run.counts["cache flushes"] + accounts.flushes,
    }


def figure(key: str) -> Callable[..., int]:
    return lambda device=None: memory_stats()[key]


def reset_peak(device: object = None) -> None:
    accounts.peak_since_reset = accounts.used


def mem_get_info(device: object = None) -> tuple[int, int]:
    lazy_init()
    return run.machine.memory - costs.CONTEXT_BYTES - accounts.reserved, run.machine.memory


def set_memory_fraction(share: float, device: object = None) -> None:
    lazy_init()
    accounts.limit = min(int(share * run.machine.memory), run.machine.memory - costs.CONTEXT_BYTES)


def empty_cache() -> None:
    if accounts.reserved > accounts.used:
        streams.synchronize()
    library.empty_cache()


def record_stream(tensor: torch.Tensor, stream: streams.Stream) -> None:
    if not run.is_dry:
        races.history_of(tensor.untyped_storage(), streams.STREAMS).recorded.add(stream)


def resize_storage(storage: torch.UntypedStorage, size: int) -> torch.UntypedStorage:
    if storage.device.type != "cuda":
        return resize_host_storage(storage, size)
    races.note_free(storage._cdata)
    with backstage():
        holder = torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage, 0, (0,), (1,))
        torch.ops.virtual_gpu.resize_storage(holder, size)
    return storage


def seed_all(seed: int) -> None:
    for generator in generators:
        generator.manual_seed(seed)


def set_all_states(states: list[torch.Tensor]) -> None:
    for generator, state in zip(generators, states, strict=False):
        generator.set_state(state)


def another(function: Callable) -> Callable:
    """Dynamo keeps tables by function, so two names cannot share one."""
    return lambda *args, **kwargs: function(*args, **kwargs)


RUNTIME = SimpleNamespace(
    cudaError=SimpleNamespace(success=0),
    cudaGetErrorString=lambda code: f"error {code}",
    cudaHostRegister=lambda address, size, flags: library.host_register(address, size),
    cudaHostUnregister=library.host_unregister,
)
RANDOM = dict(
    manual_seed=lambda seed: generators[index_of()].manual_seed(seed),
    manual_seed_all=seed_all,
    initial_seed=lambda: generators[index_of()].initial_seed(),
    get_rng_state=lambda device=None: generators[index_of(device)].get_state(),
    set_rng_state=lambda state, device=None: generators[index_of(device)].set_state(state),
    get_rng_state_all=lambda: [generator.get_state() for generator in generators[: device_count()]],
    set_rng_state_all=set_all_states,
)
MEMORY = dict(
    empty_cache=empty_cache,
    memory_stats=memory_stats,
    memory_allocated=figure("allocated_bytes.all.current"),
    max_memory_allocated=figure("allocated_bytes.all.peak"),
    memory_reserved=figure("reserved_bytes.all.current"),
    max_memory_reserved=figure("reserved_bytes.all.peak"),
    reset_peak_memory_stats=reset_peak,
    mem_get_info=mem_get_info,
    set_per_process_memory_fraction=set_memory_fraction,
    get_allocator_backend=lambda: "native",
    _set_allocator_settings=set_allocator_settings,
)
COMMON = dict(
    is_available=lambda: device_count() > 0,
    device_count=device_count,
    current_stream=streams.current_stream,
    set_stream=streams.set_stream,
    synchronize=streams.synchronize,
)
CUDA = dict(
    init=lazy_init,
    _lazy_init=lazy_init,
    is_initialized=lambda: started_in == os.getpid(),
    current_device=current_device,
    set_device=set_device,
    _exchange_device=exchange_device,
    _maybe_exchange_device=another(exchange_device),
    get_device_properties=properties,
    get_device_capability=lambda device=None: run.machine.capability,
    get_device_name=lambda device=None: properties(device).name,
    is_bf16_supported=lambda including_emulation=True: True,
    is_current_stream_capturing=lambda: False,
    default_generators=generators,
    default_stream=lambda device=None: streams.DEFAULT,
    stream=on_stream,
    Stream=streams.Stream,
    Event=streams.Event,
    cudart=lambda: lazy_init() or RUNTIME,
    _cudart=RUNTIME,
)


def install() -> None:
    vars(torch.cuda).update(CUDA | COMMON | MEMORY | RANDOM)
    vars(torch.cuda.random).update(RANDOM)
    vars(torch.cuda.memory).update(MEMORY)
    vars(torch.accelerator).update({name: another(function) for name, function in (COMMON | MEMORY).items()})
    torch._C._cuda_isCurrentStreamCapturing = lambda: False
    torch._C._cuda_getCurrentRawStream = lambda index: streams.current_stream().cuda_stream
    torch._C._nccl_version = lambda: 2 << 32 | 28 << 16
    torch._C._nccl_version_suffix = lambda: b""
    torch._C._accelerator_setAllocatorSettings = set_allocator_settings
    torch._C._cuda_cudaCachingAllocator_set_allocator_settings = set_allocator_settings
    torch._C._host_emptyCache = library.empty_host_cache
    torch.accelerator.empty_host_cache = library.empty_host_cache
    torch.Tensor.record_stream = record_stream
    torch.UntypedStorage.resize_ = resize_storage
