"""Single safetensors files, through the page cache and around it."""

import errno
import fcntl
import os

import pytest
import torch
from safetensors.torch import load_file

from colo_plugin.checkpoint.checksums import Checksum
from colo_plugin.checkpoint.files import write_tensors
from colo_plugin.checkpoint.snapshot import Snapshot

TENSORS = {
    "odd": torch.arange(3, dtype=torch.uint8),
    "pages": torch.arange(4096.0).view(64, 64),
    "scalar": torch.tensor(7),
    "empty": torch.zeros(0, 2),
    "transposed": torch.arange(2048.0).view(32, 64).t().bfloat16(),
}


def take(snapshot):
    snapshot.restart(lambda nbytes: torch.empty(nbytes, dtype=torch.uint8))
    return {name: snapshot.copy(tensor) for name, tensor in TENSORS.items()}


@pytest.mark.skipif(not hasattr(os, "O_DIRECT"), reason="needs O_DIRECT")
@pytest.mark.parametrize("is_refused", [False, True])
def test_whole_pages_of_a_snapshot_bypass_the_cache_unless_the_file_system_refuses(tmp_path, monkeypatch, is_refused):
    write, direct = os.write, []

    def write_some(descriptor, data):
        if fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_DIRECT:
            direct.append(data)
            if is_refused and len(direct) > 1:
                raise OSError(errno.EINVAL, "Invalid argument")
        return write(descriptor, data[:8192])

    tensors, path = take(Snapshot()), tmp_path / "file"
    with monkeypatch.context() as patches:
        patches.setattr(os, "write", write_some)
        digest = write_tensors(path, tensors, is_direct=True)
    torch.testing.assert_close(load_file(path), TENSORS, rtol=0, atol=0)
    assert Checksum.of(path).xxh3_64 == digest
    if not direct:
        pytest.skip("this file system has no direct I/O")
    assert {16384, 4096} <= set(map(len, direct))


def test_a_snapshot_reuses_the_last_ones_memory():
    snapshot = Snapshot()
    first, second = take(snapshot), take(snapshot)
    assert all(first[name].data_ptr() == second[name].data_ptr() for name in TENSORS)
    assert snapshot.nbytes == sum(tensor.nbytes for tensor in TENSORS.values())
