"""Runs at every Python start, and only arranges to act when certain modules are imported.

It teaches `accelerate launch` about `--config` and the `colo:` section, and turns the plugin on in the ranks of
such a launch. `COLO_PLUGIN_HOOK=0` turns it off.
"""

import os
import sys

TYPE_CHECKING = False  # importing `typing` would slow every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from types import CodeType, ModuleType

LAUNCHER = "accelerate.commands.launch"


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
        loader = spec.loader
        execute = loader.exec_module

        def import_and_run(name: str) -> "CodeType":
            """`python -m` asks for the code and runs it as `__main__`, with no import to patch."""
            return compile(f"from {name} import main; main()", f"<{name}>", "exec")

        def execute_and_patch(module: "ModuleType") -> None:
            vars(loader).pop("get_code", None)
            execute(module)
            if patcher := self.patchers.pop(name, None):
                import_module(patcher).patch(module)

        loader.exec_module = execute_and_patch  # type: ignore[method-assign]
        if name == LAUNCHER:
            vars(loader)["get_code"] = import_and_run
        return spec


if os.environ.get("COLO_PLUGIN_HOOK") != "0":
    _patchers = {LAUNCHER: "colo_plugin.hf.bootstrap.launch"}
    if "COLO_PLUGIN_CONFIG" in os.environ:
        _patchers["accelerate.accelerator"] = "colo_plugin.hf.bootstrap.entry"
        _patchers["transformers.trainer"] = "colo_plugin.hf.bootstrap.entry"
        _patchers["transformers.core_model_loading"] = "colo_plugin.hf.bootstrap.loading"
        _patchers["transformers.quantizers.quantizer_bnb_4bit"] = "colo_plugin.hf.bootstrap.four_bit_placement"
    sys.meta_path.insert(0, AfterImport(_patchers))
