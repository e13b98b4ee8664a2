"""Another name for `colo_plugin.recipe`, which copies of the recipes import."""

import sys

from colo_plugin import recipe

sys.modules[__name__] = recipe
