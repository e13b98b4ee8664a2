import os
import re
from pathlib import Path

import pytest

from tests.hf.test_trl import JOB, make_rows, make_tokenizer
from tests.ranks import on_ranks
from tests.training import pad, token_rows

PAGE = Path(__file__).parents[2] / "docs/accelerate-and-trl.md"
EXAMPLES = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def name(tmp_path_factory):
    def save():
        JOB.model().save_pretrained(folder)
        make_tokenizer().save_pretrained(folder)

    folder = tmp_path_factory.mktemp("model")
    on_ranks(1, save)
    return str(folder)


@pytest.mark.parametrize("index", range(len(EXAMPLES)))
def test_the_example_runs_on_two_ranks(index, name, tmp_path):
    def run():
        os.chdir(tmp_path)
        os.environ["ACCELERATE_USE_CPU"] = "true"
        data = dict(rows=token_rows(24), collator=pad, texts=make_rows(False, 16), pairs=make_rows(True, 16))
        exec(EXAMPLES[index], {"name": name, **data})

    on_ranks(2, run)
