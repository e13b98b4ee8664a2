"""The process of the `cuda` tests: it chooses their device, and runs those that relay.py asks for.

It never uses a GPU itself, since the ranks that it forks could then not.
"""

import importlib
import importlib.util
import os
import runpy
import shutil
import sys
from multiprocessing.connection import Connection
from pathlib import Path

import pytest


def torch_is_built_for_gpus():
    """Read without importing torch, which the virtual GPU has to precede."""
    version = runpy.run_path(str(Path(importlib.util.find_spec("torch").origin).with_name("version.py")))
    return bool(version.get("cuda") or version.get("hip"))


def choose_device():
    """Load the virtual GPU if torch has no other. Returns why there is no device, or None if there is one."""
    if torch_is_built_for_gpus():
        if importlib.import_module("torch").cuda.device_count():
            return None
        return "no GPU is visible, and the virtual GPU needs a CPU-only build of torch"
    if sys.platform != "linux":
        return "torch is built without CUDA, and the virtual GPU needs Linux"
    compiler = os.environ.get("CXX", "g++")
    if not shutil.which(compiler):
        return f"torch is built without CUDA, and the virtual GPU needs the compiler {compiler}"
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # it names real GPUs
    importlib.import_module("tests.virtual_gpu")
    return None


class Worker:
    """A pytest plugin that takes the order of the tests from the connection, and sends their reports back."""

    def __init__(self, connection, skip_reason):
        self.connection = connection
        self.skip_reason = skip_reason
        self.reports = []

    def pytest_collection_modifyitems(self, items):
        if self.skip_reason:
            for item in items:
                item.add_marker(pytest.mark.skip(reason=self.skip_reason))

    def pytest_runtest_logreport(self, report):
        self.reports.append(report)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtestloop(self, session):
        if session.testsfailed:
            raise session.Interrupted("errors during collection")
        config = session.config
        items = {item.nodeid: item for item in session.items}
        while True:
            try:
                name, next_name = self.connection.recv()
            except EOFError:
                return True
            self.reports = []
            config.hook.pytest_runtest_protocol(item=items[name], nextitem=items.get(next_name))
            serialize = config.hook.pytest_report_to_serializable
            self.connection.send([serialize(config=config, report=report) for report in self.reports])


if __name__ == "__main__":
    descriptor, *arguments = sys.argv[1:]
    worker = Worker(Connection(int(descriptor)), choose_device())
    sys.exit(pytest.main(["-q", "-p", "no:cacheprovider", *arguments], plugins=[worker]))
