"""Lists the public interface of the `colo_plugin` that is imported, and compares it with a released one.

At a release, pin what it added: python -m tests.public_interface > tests/public_interface.txt
"""

import argparse
import dataclasses
import dis
import enum
import functools
import inspect
import re
import runpy
from importlib import import_module
from pathlib import Path
from unittest import mock

from accelerate import Accelerator

import colo_plugin
from colo_plugin.cli.main import main as colo

PACKAGES = ["", ".tensor", ".memory", ".pipeline", ".data"]  # all that they export
MODULES = [".tensor.distspec", ".hf.recipe", ".pipeline.simulator"]  # all that they define
SINGLE_NAMES = [
    ".memory.emulated.EmulatedDevice",
    ".hf.entry.patch",
    ".hf.launch.patch",
    ".hf.loading.patch",
    ".hf.loading.lazy_loading",
]
COMMANDS = ["plan", "check", "report"]
SPECIAL_METHODS = ["__call__", "__deepcopy__", "__eq__", "__hash__"]
DOCUMENTED_ATTRIBUTES = [
    *["dim_names", "ranks", "shape", "is_sharded", "payload", "place", "state"],
    *["capacity", "warmup_non_model_data_ratio", "train", "eval", "sample_prompts"],
]


def is_ours(value):
    return getattr(value, "__module__", "").startswith("colo_plugin")


def describe_call(function):
    """The signature without annotations, which may change freely."""
    signature = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in signature.parameters.values()]
    return str(signature.replace(parameters=parameters, return_annotation=signature.empty))


def describe_class(path, kind):
    bases = [base.__name__ for base in kind.__mro__[1:] if not is_ours(base) and base.__name__ not in ("object", "ABC")]
    if bases:
        yield f"{path} is a {bases[0]}", ""
    if issubclass(kind, enum.Enum):
        yield from ((f"{path}.{member.name}", "") for member in kind)
        return
    yield path, describe_call(kind.__init__) if is_ours(kind.__init__) else ""
    if dataclasses.is_dataclass(kind):
        yield from ((f"{path}.{field.name}", "") for field in dataclasses.fields(kind) if field.name[0] != "_")
    own = {name: member for base in reversed(kind.__mro__) if is_ours(base) for name, member in vars(base).items()}
    for name, member in own.items():
        if name.startswith("_") and name not in SPECIAL_METHODS:
            continue
        if inspect.isfunction(member) or isinstance(member, classmethod | staticmethod):
            yield f"{path}.{name}", describe_call(getattr(kind, name))
        elif isinstance(member, property | functools.cached_property):
            yield f"{path}.{name}", ""
    # What a constructor stores is as visible as a property, and either may become the other.
    for base in filter(is_ours, kind.__mro__):
        init = inspect.unwrap(vars(base).get("__init__", object.__init__))
        steps = dis.get_instructions(init) if inspect.isfunction(init) else []
        stored = [step.argval for step in steps if step.opname == "STORE_ATTR"]
        yield from ((f"{path}.{name}", "") for name in stored if name in DOCUMENTED_ATTRIBUTES)


def describe_value(path, value):
    if inspect.isclass(value):
        yield from describe_class(path, value)
    else:
        yield path, describe_call(value) if callable(value) else ""


def python_names():
    for suffix in PACKAGES:
        package = import_module(f"colo_plugin{suffix}")
        for name in package.__all__:
            yield from describe_value(f"colo_plugin{suffix}.{name}", getattr(package, name))
    for suffix in MODULES:
        module = import_module(f"colo_plugin{suffix}")
        for name, value in vars(module).items():
            is_defined_here = getattr(value, "__module__", None) == module.__name__ and callable(value)
            if name in getattr(module, "__all__", ()) or (is_defined_here and not name.startswith("_")):
                yield from describe_value(f"colo_plugin{suffix}.{name}", value)
    for suffix in SINGLE_NAMES:
        module, _, name = f"colo_plugin{suffix}".rpartition(".")
        yield from describe_value(f"colo_plugin{suffix}", getattr(import_module(module), name))
    accelerator = Accelerator(cpu=True, plugins=[colo_plugin.ColoPlugin()])
    yield "accelerator.pipeline_step", describe_call(accelerator.pipeline_step)


class Parsing(BaseException):
    """Ends a program at the moment when it would read its command line."""


def parser_of(program):
    def stop(parser, *args, **kwargs):
        raise Parsing(parser)

    with mock.patch.object(argparse.ArgumentParser, "parse_args", stop):
        try:
            program()
        except Parsing as parsing:
            return parsing.args[0]
    raise AssertionError(f"{program} reads no command line")


def describe_flags(command, actions):
    positions = [action for action in actions if not action.option_strings]
    for action in actions:
        takes = "switch" if action.nargs == 0 else f"nargs={action.nargs or 1}"
        default = "required" if action.required else f"default={action.default!r}"
        for name in action.option_strings or [f"argument {positions.index(action) + 1}"]:
            yield f"{command} {name}", f"{takes}, {default}"
            yield from ((f"{command} {name} {choice}", "") for choice in action.choices or ())


def command_flags():
    for name in COMMANDS:
        (commands,) = (action for action in parser_of(functools.partial(colo, [name]))._actions if action.choices)
        yield from describe_flags(f"colo {name}", [a for a in commands.choices[name]._actions if a.dest != "help"])


def recipe_flags(path):
    """The flags that the recipe defines, and those of transformers and TRL to which it gives its own default."""
    parser = parser_of(lambda: runpy.run_path(str(path), run_name="recipe")["main"]())
    kinds = [kind for kind in parser.dataclass_types if not kind.__module__.startswith(("transformers", "trl"))]
    own = {field.name for kind in kinds for field in dataclasses.fields(kind)}
    own |= set(parser._defaults) - {"dataloader_pin_memory"}  # it follows the machine
    yield from describe_flags(f"recipes/{path.name}", [action for action in parser._actions if action.dest in own])


def current_interface():
    """A description for each public name. An empty one says only that the name exists."""
    recipes = sorted((Path(colo_plugin.__file__).parents[1] / "recipes").glob("*.py"))
    entries = [*python_names(), *command_flags(), *(entry for path in recipes for entry in recipe_flags(path))]
    return dict(entries)


def read_interface(path):
    lines = [line.partition(": ") for line in path.read_text().splitlines()]
    return {name: description for name, _, description in lines}


def split_parameters(description):
    """Those that can be given by position, and the others."""
    flat = description[1:-1]
    parameters = re.findall(r"(?:[^,(\[{]|\([^)]*\)|\[[^]]*]|{[^}]*})+", flat)
    parameters = [parameter.strip() for parameter in parameters]
    count = next((index for index, text in enumerate(parameters) if text.startswith("*")), len(parameters))
    return parameters[:count], [text for text in parameters[count:] if text != "*"]


def still_serves(released, current):
    """Whether every use that the released description allowed means the same under the current one."""
    if not released.startswith("(") or not current.startswith("("):
        return released in ("", current)
    old_positional, old_others = split_parameters(released)
    positional, others = split_parameters(current)
    if positional[: len(old_positional)] != old_positional:
        return False
    rest = positional[len(old_positional) :] + others
    is_shifted = len(positional) > len(old_positional) and any(re.match(r"\*\w", text) for text in old_others)
    added = [text for text in rest if text not in old_others]
    return set(old_others) <= set(rest) and not is_shifted and all("=" in text or text[0] == "*" for text in added)


if __name__ == "__main__":
    for name, description in current_interface().items():
        print(f"{name}: {description}" if description else name)
