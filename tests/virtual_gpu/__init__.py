"""A CUDA device, NCCL and a simulated clock for a CPU-only torch. Import it before torch; see README.md."""

from . import native  # noqa: F401  # isort: skip

from . import compiler, four_bit, host, kernels, nccl, torch_cuda
from .costs import H100, H100_500W, RTX_4090, RTX_4090_X4, Machine
from .native import accounts
from .state import run
from .streams import now

__all__ = ["H100", "H100_500W", "RTX_4090", "RTX_4090_X4", "Machine", "accounts", "four_bit", "now", "run", "start"]

kernels.install()
torch_cuda.install()
nccl.install()
compiler.install()


def start(
    machine: Machine = H100, *, gpus: int | None = None, dry: bool = False, alone: bool = False, stands_for: int = 1
) -> None:
    """Call it once in each rank, after any fork and before any use of the device.

    `dry` skips the arithmetic on large tensors, and the race detector. With `alone`, this process stands for all of
    WORLD_SIZE ranks, and every other rank is taken to send what it sends. With `stands_for`, only every so
    many ranks have a process, and those that follow each are taken to send what it sends.
    """
    run.machine = machine
    run.gpus = machine.gpus if gpus is None else gpus
    run.is_dry = dry
    run.is_alone = alone
    run.stands_for = stands_for
    # Bytes that nobody wrote read as NaN, except where they stand for results that were skipped.
    accounts.fresh_byte = 0 if dry else 0xFF
    if dry:
        host.become_virtual_machine()
    host.watch_threads()
