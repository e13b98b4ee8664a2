"""The boot file of release 0.1.0. An editable install keeps its copy when the package moves on."""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import ModuleType


class AfterImport:
    """Calls `patch(module)` of one of our modules, once, right after the module that it patches is imported."""

    def __init__(self, patchers: dict[str, str]) -> None:
        self.patchers = patchers

    def find_spec(self, name: str, path: object = None, target: object = None) -> "ModuleSpec | None":
        if name not in self.patchers:
            return None
        from importlib import import_module, machinery

        spec = machinery.PathFinder.find_spec(name, path)  # type: ignore[arg-type]
        if spec is None or spec.loader is None:
            return None
        execute = spec.loader.exec_module

        def execute_and_patch(module: "ModuleType") -> None:
            execute(module)
            if patcher := self.patchers.pop(name, None):
                import_module(patcher).patch(module)

        spec.loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        return spec


if os.environ.get("COLO_PLUGIN_HOOK") != "0":
    _patchers = {"accelerate.commands.launch": "colo_plugin.hf.launch"}
    if "COLO_PLUGIN_CONFIG" in os.environ:
        _patchers["accelerate.accelerator"] = "colo_plugin.hf.entry"
        _patchers["transformers.trainer"] = "colo_plugin.hf.entry"
        _patchers["transformers.core_model_loading"] = "colo_plugin.hf.loading"
    sys.meta_path.insert(0, AfterImport(_patchers))
