import re
from pathlib import Path

import colo_plugin.memory
import colo_plugin.pipeline  # noqa: F401  (imported once, before any fork)
from tests.ranks import on_ranks

PAGE = Path(__file__).parents[2] / "docs/building-blocks.md"


def test_the_building_blocks_examples_run_as_one_script():
    blocks = re.findall(r"```python\n(.*?)```", PAGE.read_text(), re.DOTALL)
    assert len(blocks) > 1
    on_ranks(2, lambda: exec("\n".join(blocks), {}))
