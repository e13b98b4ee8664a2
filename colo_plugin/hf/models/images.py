"""Images for a vision tower, made without its processor, so that probes and checks can run it."""

from __future__ import annotations

import inspect
from collections.abc import Collection, Iterator
from typing import Any

import torch

from colo_plugin.tensor_parallel.probe import attempt

Image = dict[str, torch.Tensor]  # a batch of one
PATCHES_A_SIDE = 4


def image_forms(vision: Any, inputs: Collection[str], is_small: bool = False) -> Iterator[Image]:
    """The forms in which processors pass one image, with its pixels still unset. `vision` is the tower's config."""
    patch = getattr(vision, "patch_size", None)
    patch = patch if isinstance(patch, int) else 16
    side = PATCHES_A_SIDE
    if "image_grid_thw" in inputs:  # a list of patches, as in Qwen-VL
        width = 3 * getattr(vision, "temporal_patch_size", 1) * patch**2
        yield {"pixel_values": torch.empty(side**2, width), "image_grid_thw": torch.tensor([[1, side, side]])}
        return
    size = (None if is_small else getattr(vision, "image_size", None)) or side * patch
    height, width = (size, size) if isinstance(size, int) else size
    for tiles in [(), (1,), (2,)]:  # whole as in LLaVA, one tile as in Idefics, or one and an overview as in LLaVA-NeXT
        image = {"pixel_values": torch.empty(1, *tiles, 3, height, width)}
        yield image
        if "image_sizes" in inputs:
            yield image | {"image_sizes": torch.tensor([[height, width]])}


class VisionTower:
    """Runs a model's tower on two random images, in the first form that it takes."""

    def __init__(self, model: Any) -> None:
        self.model = model
        self.dtype = model.dtype
        inputs = inspect.signature(model.get_image_features).parameters
        vision = model.config.vision_config
        # Small ones first, for a tower that takes any size.
        self.forms = [image for is_small in (True, False) for image in image_forms(vision, inputs, is_small)]
        self.is_settled = False

    @classmethod
    def within(cls, model: Any) -> VisionTower | None:
        for module in model.modules():
            config = getattr(module, "config", None)
            if hasattr(type(module), "get_image_features") and hasattr(config, "vision_config"):
                return cls(module)
        return None

    def __call__(self, device: torch.device) -> None:
        while not self.is_settled and len(self.forms) > 1:
            if attempt(lambda: self._encode(device)) is not None:
                self.is_settled = True
                return
            del self.forms[0]
        self._encode(device)

    def _encode(self, device: torch.device) -> Any:
        # Two, or a module that mixes up images and heads would pass.
        images = {name: torch.cat([values, values]).to(device) for name, values in self.forms[0].items()}
        images["pixel_values"] = torch.randn_like(images["pixel_values"], dtype=self.dtype)
        return self.model.get_image_features(**images)
