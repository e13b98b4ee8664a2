import os
import tempfile

os.environ.setdefault("OMP_NUM_THREADS", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("HF_HUB_DISABLE_TELEMETRY", "1")
os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
# Counting GPUs in this way does not start CUDA, which forked ranks could then not use.
os.environ.setdefault("PYTORCH_NVML_BASED_CUDA_CHECK", "1")

from tests.cuda.relay import IS_WORKER, Relay

# Subprocesses inherit it, and the user's own cache stays as it is.
_DATA_CACHE = tempfile.TemporaryDirectory()
os.environ["HF_DATASETS_CACHE"] = _DATA_CACHE.name
WITH_GPUS = dict(os.environ)
if not IS_WORKER:
    # The other tests, their ranks and their subprocesses stay on the CPU, whatever the machine has.
    os.environ["CUDA_VISIBLE_DEVICES"] = ""


def pytest_configure(config):
    if not IS_WORKER:
        config.pluginmanager.register(Relay(WITH_GPUS))
