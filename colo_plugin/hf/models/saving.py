"""Writes a sharded model as an ordinary Hugging Face checkpoint, and reads one into it."""

from __future__ import annotations

import inspect
import logging
import os
import tempfile
from collections.abc import Callable
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import remove_tied_weights_from_state_dict
from transformers.utils import ADAPTER_SAFE_WEIGHTS_NAME, SAFE_WEIGHTS_INDEX_NAME, SAFE_WEIGHTS_NAME
from transformers.utils.hub import convert_file_size_to_int
from transformers.utils.logging import set_tqdm_hook

from colo_plugin.checkpoint import background, edits
from colo_plugin.checkpoint.files import CheckpointError, map_tensors, read_json, replacing
from colo_plugin.checkpoint.writer import SnapshotWriter, Writer
from colo_plugin.comm.group import world_rank
from colo_plugin.engine.model import ShardedModel
from colo_plugin.hf.bootstrap.loading import lazy_loading
from colo_plugin.hf.models import prompts
from colo_plugin.hf.models.four_bit_state import as_bitsandbytes, refuse_parts, without_four_bit
from colo_plugin.hf.models.weight_files import snapshot_weights, write_weights
from colo_plugin.hf.models.whole_weights import State, is_whole_here, on_the_writer, saving_group, show
from colo_plugin.params.patches import Patches
from colo_plugin.params.spec import ParamSpec
from colo_plugin.tensor.deferred import Deferred, realize, unreadable

logger = logging.getLogger("colo_plugin")
MAX_SHARD_SIZE = "5GB"


def is_peft(model: Any) -> bool:
    return any(kind.__name__ == "PeftModel" for kind in type(model).__mro__)


def has_adapters(model: Any) -> bool:
    """Through a `PeftModel` or transformers' own `add_adapter`. Either saves the adapters alone."""
    return is_peft(model) or getattr(model, "_hf_peft_config_loaded", False)


def save_model(sharded: ShardedModel, folder: Path, writer: Writer | None = None) -> None:
    """As the Trainer does: through a transformers or peft model's `save_pretrained`, which may be the script's."""
    model: Any = sharded.root
    background.join()  # it may be writing to the same folder
    is_pretrained = isinstance(model, PreTrainedModel) or is_peft(model)
    if not (is_pretrained and _saves_in_its_own_way(model)):
        save_weights(sharded, folder, writer=writer)
    elif not (is_whole_here(sharded) and world_rank()):
        with nullcontext() if world_rank() else edits.overwriting(folder):
            model.save_pretrained(os.fspath(folder), state_dict=None, is_main_process=True)


def save_weights(
    sharded: ShardedModel, folder: Path, max_shard_size: int | str = MAX_SHARD_SIZE, writer: Writer | None = None
) -> None:
    """In the library's own format, whatever the model's class would do. `writer` is that of a checkpoint."""
    if isinstance(writer, SnapshotWriter) and not has_adapters(sharded.root) and not sharded.is_lent:
        _snapshot(sharded, folder, convert_file_size_to_int(max_shard_size), writer)
    else:
        _stream(sharded, sharded.root, folder, writer, max_shard_size=max_shard_size)


def save_pretrained(
    sharded: ShardedModel, model: Any, method: Callable[..., Any], /, *args: Any, **options: Any
) -> Any:
    """Stands for `method`, the `save_pretrained` of the sharded model or of a part of it."""
    is_usual = not (options.get("variant") or options.get("push_to_hub")) and options.get("save_original_format", True)
    if not (_is_the_librarys(method) and is_usual):
        if not has_adapters(model):
            refuse_parts(dict(model.named_parameters()))
        return _call_on_whole_weights(sharded, method, args, options)
    given = inspect.signature(method).bind(*args, **options).arguments
    options = given.pop("kwargs", {}) | given
    options.pop("is_main_process", None)
    return _stream(sharded, model, Path(options.pop("save_directory")), None, **options)


def _saves_in_its_own_way(model: Any) -> bool:
    return not _is_the_librarys(getattr(model.save_pretrained, "__wrapped__", None))


def _is_the_librarys(method: Any) -> bool:
    function = getattr(method, "__func__", None)
    return function is _library_method(method.__self__) if function else False


def _library_method(model: Any) -> Callable[..., Any] | None:
    kinds = (kind for kind in type(model).__mro__ if kind is PreTrainedModel or kind.__name__ == "PeftModel")
    return next((kind.save_pretrained for kind in kinds), None)  # type: ignore[attr-defined]


def _call_on_whole_weights(
    sharded: ShardedModel, method: Callable[..., Any], args: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Unknown code may read any weight. Where they are split, it runs on the first rank, with all in host memory."""
    background.join()
    if sharded.is_lent or not any(param.is_sharded for param in sharded.params):
        return method(*args, **options)
    writing = on_the_writer(sharded, saving_group(sharded), options.get("state_dict"))
    with writing as (state, given), Patches() as patches:
        if state is None:
            return None
        show(sharded, sharded.root.modules(), state, patches, is_read=True)
        for module in sharded.root.modules():
            if inner_method := getattr(vars(module).get("save_pretrained"), "__wrapped__", None):
                patches.set(module, "save_pretrained", inner_method)
        if given is not None:
            options = options | {"state_dict": _realize_all(given)}
        return method(*args, **options)


def _stream(
    sharded: ShardedModel,
    model: Any,
    folder: Path,
    writer: Writer | None,
    /,
    max_shard_size: int | str = MAX_SHARD_SIZE,
    state_dict: State | None = None,
    **options: Any,
) -> None:
    """One tensor at a time, so the model need not fit in the first rank's memory."""
    background.join()  # it may be writing to the same folder
    group = saving_group(sharded)
    if group.size == 1 and world_rank():
        return
    with on_the_writer(sharded, group, state_dict) as (state, given), Patches() as patches:
        if state is None:
            return
        show(sharded, prompts.encoder_modules(model), state, patches, is_read=True)
        prefix = next(f"{name}.".lstrip(".") for name, module in sharded.root.named_modules() if module is model)
        state = {key.removeprefix(prefix): value for key, value in state.items() if key.startswith(prefix)}
        # peft may have picked and renamed the given entries already, and would find none of them again.
        if given is not None and not (has_adapters(model) and given.keys() - state.keys()):
            state = given
        folder.mkdir(parents=True, exist_ok=True)
        with edits.overwriting(folder):
            if has_adapters(model):
                return _save_adapters(model, state, folder, options)
            state = as_bitsandbytes(model, state)
            if isinstance(model, PreTrainedModel):
                _save_all_but_weights(model, folder, options)
            write_weights(as_saved(model, state), folder, convert_file_size_to_int(max_shard_size), writer)


def _snapshot(sharded: ShardedModel, folder: Path, max_file_bytes: int, writer: SnapshotWriter) -> None:
    """Each rank takes a share of the same tensors into host memory, and later writes them."""
    model, world = sharded.root, sharded.engine.mesh.world
    with sharded.resharding() as (state, resharder):
        with world.failing_together(f"writing {folder}"):
            folder.mkdir(parents=True, exist_ok=True)
            if world.index == 0 and isinstance(model, PreTrainedModel):
                _save_all_but_weights(model, folder, {})
        tensors = as_saved(model, as_bitsandbytes(model, state))
        snapshot_weights(tensors, folder, max_file_bytes, writer, resharder, world)


def _save_all_but_weights(model: Any, folder: Path, options: dict[str, Any]) -> None:
    """The library's own work: the configuration, and any custom code."""
    with tempfile.TemporaryDirectory() as scratch:
        hook = set_tqdm_hook(lambda bar, args, kwargs: bar(*args, **kwargs | {"disable": True}))  # it would count to 0
        try:
            PreTrainedModel.save_pretrained(model, scratch, state_dict={}, **options)
        finally:
            set_tqdm_hook(hook)
        for path in Path(scratch).rglob("*"):
            if path.is_file() and path.suffix != ".safetensors":
                target = folder / path.relative_to(scratch)
                target.parent.mkdir(parents=True, exist_ok=True)
                with replacing(target) as file:
                    file.write(path.read_bytes())


def _save_adapters(model: Any, state: State, folder: Path, options: dict[str, Any]) -> None:
    from peft import get_peft_model_state_dict

    selection = {"save_embedding_layers": options.get("save_embedding_layers", "auto")}
    picked = {
        id(tensor)
        for name in model.peft_config
        for tensor in get_peft_model_state_dict(model, dict(state), name, **selection).values()
    }
    state = {key: realize(value).cpu() if id(value) in picked else value for key, value in state.items()}
    (_library_method(model) or type(model).save_pretrained)(model, os.fspath(folder), state_dict=state, **options)


def as_saved(model: Any, state: State) -> State:
    """The names and tensors that a file holds. Tied copies go, and stacked experts come apart. Nothing is read."""
    if not isinstance(model, PreTrainedModel):
        return state
    ignored = getattr(model, "_keys_to_ignore_on_save", None) or ()
    tokens: dict[int, torch.Tensor] = {}
    stand_ins = {
        key: tokens.setdefault(id(value), torch.empty(1)) for key, value in state.items() if key not in ignored
    }
    return revert_weight_conversion(
        model, {key: state[key] for key in remove_tied_weights_from_state_dict(stand_ins, model)}
    )


def load_model(sharded: ShardedModel, folder: Path) -> None:
    """Every rank checks the whole checkpoint before any weight changes, and then reads its own slices."""
    model: Any = sharded.root
    with sharded.engine.mesh.world.failing_together(f"opening {folder}"), Patches() as patches:
        state = sharded.whole_state(_name_only)
        prompts.stand_in_for_prompts(model, state, patches)
        show(sharded, prompts.encoder_modules(model), state, patches, is_read=False)
        holds_adapters = has_adapters(model) and not (folder / SAFE_WEIGHTS_NAME).exists()
        values = (_read_adapters if holds_adapters else _read_weights)(model, state, folder)
        for name, param in sharded.named_params().items():
            if param.spec.is_trainable and name not in values and holds_adapters:
                logger.warning(f"[colo] {name} is trained, but an adapter's file cannot hold it. Use modules_to_save.")
    sharded.load(values)


def _name_only(spec: ParamSpec) -> torch.Tensor:
    return unreadable(spec.shape, spec.dtypes.stored, torch.device("cpu"), "Only names are read.")


def _match(path: Path, found: State, expected: State, state: State) -> State:
    """The file's tensors under the model's own names, for those that saving only renames."""
    for name, tensor in expected.items():
        if name not in found or found[name].shape != tensor.shape:
            there = f"has shape {tuple(found[name].shape)}" if name in found else "is missing"
            raise CheckpointError(f"{path} is for another model: {name} {there}, and should be {tuple(tensor.shape)}.")
    by_identity = {id(tensor): found[name] for name, tensor in expected.items()}
    return {key: by_identity[id(tensor)] for key, tensor in state.items() if id(tensor) in by_identity}


def _read_weights(model: Any, state: State, folder: Path) -> State:
    path = folder / SAFE_WEIGHTS_INDEX_NAME
    if path.exists():
        files = sorted(set(read_json(path).get("weight_map", {}).values()))
    else:
        path, files = folder / SAFE_WEIGHTS_NAME, [SAFE_WEIGHTS_NAME]
    found = {name: tensor for file in files for name, tensor in map_tensors(folder / file).items()}
    found, state = without_four_bit(model, found), without_four_bit(model, state)
    expected = as_saved(model, state)
    if strangers := sorted(found.keys() - expected.keys() - state.keys()):
        raise CheckpointError(f"{path} is for another model: this one has no {strangers[0]}.")
    left_out: set[str] = set()
    if isinstance(model, PreTrainedModel) and _saves_in_its_own_way(model):
        # The script's own method may skip what does not train.
        frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
        skipped = {id(tensor) for key, tensor in expected.items() if key not in found}
        left_out = {key for key in frozen if id(state[key]) in skipped}
        skipped = {id(state[key]) for key in left_out}
        expected = {key: tensor for key, tensor in expected.items() if id(tensor) not in skipped}
    if not expected.keys() <= found.keys():  # accelerate saves under the modules' names, and any one of tied names
        own = {key: tensor for key, tensor in state.items() if key in found}
        expected = own if set(map(id, own.values())) == set(map(id, state.values())) else expected
    values = _match(path, found, expected, state)
    ignored = {*(getattr(model, "_keys_to_ignore_on_save", None) or ()), *left_out}
    if converted := [k for k, v in state.items() if k not in values and k not in ignored and isinstance(v, Deferred)]:
        with lazy_loading(), torch.random.fork_rng([]):  # transformers itself stacks the experts again
            twin = type(model).from_pretrained(folder, config=model.config, dtype=model.dtype).state_dict()
        values |= {key: twin[key] for key in converted}
    return values


def _read_adapters(model: Any, state: State, folder: Path) -> State:
    from peft import get_peft_model_state_dict

    values: State = {}
    known = set(map(id, state.values()))
    for name in model.peft_config if is_peft(model) else model.active_adapters():
        path = folder / (name if is_peft(model) and name != "default" else "") / ADAPTER_SAFE_WEIGHTS_NAME
        prefix = "" if is_peft(model) else "base_model.model."
        found = {key.removeprefix(prefix): tensor for key, tensor in map_tensors(path).items()}
        # Whether embeddings were saved depended on the model at that time, so the file decides.
        expected = get_peft_model_state_dict(model, dict(state), name, save_embedding_layers=False)
        expected |= {key: state[key] for key in found.keys() & state.keys() - expected.keys()}
        if strangers := sorted(found.keys() - expected.keys()):
            raise CheckpointError(f"{path} is for another adapter: this one has no {strangers[0]}.")
        if reshaped := [key for key, tensor in expected.items() if id(tensor) not in known]:
            raise CheckpointError(f"peft stores {reshaped[0]} in another form, which a sharded model cannot load.")
        values |= _match(path, found, expected, state)
    return values


def whole_state_dict(sharded: ShardedModel) -> State | None:
    with sharded.gathering(saving_group(sharded)) as state:
        if state and not has_adapters(sharded.root):
            return _realize_all(as_bitsandbytes(sharded.root, state))
        return state and _realize_all(state)


def _realize_all(state: State) -> State:
    """Tied entries stay one tensor."""
    values = {id(tensor): realize(tensor) for tensor in {id(t): t for t in state.values()}.values()}
    return {key: values[id(tensor)] for key, tensor in state.items()}
