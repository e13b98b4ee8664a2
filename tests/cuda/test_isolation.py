"""These are CPU tests: nothing of the `cuda` tests may reach them or the product."""

import re
import subprocess
import sys
from pathlib import Path

import torch

ROOT = Path(__file__).parents[2]


def test_the_cpu_tests_and_their_subprocesses_see_no_gpu():
    assert not torch.cuda.is_available()
    command = [sys.executable, "-c", "import os; print(repr(os.environ.get('CUDA_VISIBLE_DEVICES')))"]
    assert subprocess.check_output(command, text=True).strip() == "''"


def test_the_product_never_names_the_virtual_gpu():
    files = [file for folder in ("colo_plugin", "boot", "recipes") for file in (ROOT / folder).rglob("*.py")]
    assert files
    assert not [file for file in files if re.search(r"virtual[ _-]?(gpu|h100)", file.read_text(), re.IGNORECASE)]
