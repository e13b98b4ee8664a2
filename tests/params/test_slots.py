import inspect

from torch import nn

from colo_plugin.params.patches import Patches
from colo_plugin.params.slots import Slot, replace_forward, restore_wrappers, wrap_forward


class Leaf(nn.Module):
    def forward(self, trail, extra=None):
        return [*trail, "own"]


def noting(name):
    return lambda forward, trail: forward([*trail, name])


def test_wrappers_nest_by_slot_and_not_by_arrival():
    module, patches = Leaf(), Patches()
    for slot in (Slot.SEQUENCE_PARALLEL, Slot.PIPELINE_STAGE, Slot.TENSOR_PARALLEL):
        wrap_forward(module, slot, noting(slot), patches)
    assert module([]) == [Slot.PIPELINE_STAGE, Slot.SEQUENCE_PARALLEL, Slot.TENSOR_PARALLEL, "own"]
    assert list(inspect.signature(module.forward).parameters) == ["trail", "extra"]
    patches.undo()
    assert vars(module).keys() == vars(Leaf()).keys()


def test_wrappers_outlive_a_forward_that_is_replaced_reset_or_deleted():
    module, patches = Leaf(), Patches()
    wrap_forward(module, Slot.TENSOR_PARALLEL, noting("ours"), patches)
    module.forward = lambda trail: [*trail, "hub kernel"]
    restore_wrappers([module])
    assert module([]) == ["ours", "hub kernel"]
    module.forward = Leaf.forward.__get__(module)
    restore_wrappers([module])
    assert module([]) == ["ours", "own"]
    del module.forward
    restore_wrappers([module])
    assert module([]) == ["ours", "own"]


def test_a_forward_that_is_patched_on_the_class_later_runs(monkeypatch):
    module = Leaf()
    wrap_forward(module, Slot.ZERO_UNIT, noting("ours"), Patches())
    monkeypatch.setattr(Leaf, "forward", lambda self, trail: [*trail, "patched"])
    assert module([]) == ["ours", "patched"]


def test_a_scripts_wrapper_around_ours_runs_ours_once_and_stays_after_undo():
    module, patches = Leaf(), Patches()
    replace_forward(module, lambda trail: [*trail, "tuned"], patches)
    wrap_forward(module, Slot.TENSOR_PARALLEL, noting("ours"), patches)
    inner = module.forward
    module.forward = lambda trail: inner([*trail, "script"])
    restore_wrappers([module])
    assert module([]) == ["ours", "script", "tuned"]
    patches.undo()
    assert module([]) == ["script", "own"]
