"""Runs the tests marked `cuda` in a second pytest process, the worker, and reports them as this one's.

The other tests must see no GPU, and the virtual GPU changes torch for a whole process, so the two cannot share one.
"""

import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

WORKER_VARIABLE = "COLO_TESTS_CUDA_WORKER"
IS_WORKER = WORKER_VARIABLE in os.environ


def needs_gpu(item):
    return item is not None and item.get_closest_marker("cuda") is not None


class Relay:
    """A pytest plugin. It starts the worker at the first `cuda` test, and sends it one test's id at a time."""

    def __init__(self, environment):
        self.environment = environment | {WORKER_VARIABLE: "1", "PYTEST_ADDOPTS": ""}
        self.worker = None
        self.connection = None
        self.log = None

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, items):
        # They go last, since this process sets up and tears down no fixtures around them.
        items.sort(key=needs_gpu)

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_protocol(self, item, nextitem):
        if not needs_gpu(item):
            return None
        if self.worker is None:
            self.start(item.session)
        item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
        for report in self.run(item, nextitem):
            item.ihook.pytest_runtest_logreport(report=report)
        item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
        return True

    def pytest_unconfigure(self):
        if self.worker is None:
            return
        self.connection.close()
        try:
            self.worker.wait(10)
        except subprocess.TimeoutExpired:
            self.worker.kill()
        os.unlink(self.log)

    def start(self, session):
        config = session.config
        files = sorted({str(item.path) for item in session.items if needs_gpu(item)})
        options = [f"--tb={config.option.tbstyle}", "-m", "cuda"]
        if config.option.runxfail:
            options.append("--runxfail")
        self.connection, theirs = multiprocessing.Pipe()
        with theirs, tempfile.NamedTemporaryFile(prefix="colo-cuda-worker-", delete=False) as log:
            self.log = Path(log.name)
            self.worker = subprocess.Popen(
                [sys.executable, "-m", "tests.cuda.worker", str(theirs.fileno()), *options, *files],
                cwd=config.rootpath,
                env=self.environment,
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                pass_fds=[theirs.fileno()],
            )

    def run(self, item, nextitem):
        config = item.config
        try:
            self.connection.send((item.nodeid, nextitem.nodeid if needs_gpu(nextitem) else None))
            reports = self.connection.recv()
        except (EOFError, OSError):
            status = self.worker.wait()
            message = f"The process of the cuda tests ended with status {status}:\n{self.log.read_text()[-5000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", message, "call")]
        return [config.hook.pytest_report_from_serializable(config=config, data=data) for data in reports]
