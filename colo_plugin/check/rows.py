"""Random training rows for a small model, with an image in each where the model takes one."""

from __future__ import annotations

import inspect
from typing import Any

import torch
from torch import nn

from colo_plugin.check.miniature import NUM_WORDS
from colo_plugin.hf.models.images import image_forms

Row = dict[str, torch.Tensor]  # a batch of one, since some models list an image's patches along the first dim
LENGTH = 11  # odd, so that the ranks that split a row get uneven shares
NUM_PADS = 3
MOST_IMAGE_TOKENS = 48
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


def collate(rows: list[Row]) -> Row:
    return {key: torch.cat([row[key] for row in rows]) for key in rows[0]}


def takes_images(model: nn.Module) -> bool:
    return "pixel_values" in _inputs_of(model)


def text_rows(model: nn.Module, num_rows: int) -> list[Row]:
    ids = torch.randint(3, NUM_WORDS, (num_rows, 1, LENGTH), generator=torch.Generator().manual_seed(0))
    types = [name for name in _TOKEN_TYPES if name in _inputs_of(model) and takes_images(model)]
    return [
        {"input_ids": row, "attention_mask": torch.ones_like(row), "labels": row}
        | {name: torch.zeros_like(row) for name in types}
        for row in ids
    ]


def image_rows(model: Any, num_rows: int) -> list[Row] | None:
    """Only a processor knows the form of an image and its number of tokens, so this tries until the model agrees."""
    vision = getattr(model.config, "vision_config", None)
    token = getattr(model.config, "image_token_id", None)
    if vision is None or token is None or not takes_images(model):
        return None
    texts = text_rows(model, num_rows)
    # Some models accept fewer tokens than an image fills, so the largest count is the right one.
    for image in image_forms(vision, _inputs_of(model)):
        for num_tokens in range(MOST_IMAGE_TOKENS, 0, -1):
            if _uses_image(model, [_with_image(text, image, token, num_tokens) for text in texts[:2]]):
                return [_with_image(text, image, token, num_tokens) for text in texts]
    return None


def with_padding(model: nn.Module, rows: list[Row]) -> list[Row]:
    """Pads only two rows, since a batch with no padding takes another path. Not every model can take it."""
    right = _padded(rows[0], slice(-NUM_PADS, None), slice(-NUM_PADS, None))
    # Only the mask hides padding on the left, where an image would be. The first token's label follows a pad.
    left = rows[1] if "pixel_values" in rows[1] else _padded(rows[1], slice(NUM_PADS), slice(NUM_PADS + 1))
    return [right, left, *rows[2:]] if _has_gradients(model, [right, left]) else rows


def _padded(row: Row, masked: slice, unlabelled: slice) -> Row:
    mask = row["attention_mask"].clone()
    mask[:, masked] = 0
    labels = row["labels"].clone()
    labels[:, unlabelled] = -100
    return row | {"attention_mask": mask, "labels": labels}


def _has_gradients(model: nn.Module, rows: list[Row]) -> bool:
    try:
        model(**collate(rows)).loss.backward()
    except Exception:  # any model's own code may raise anything
        return False
    return all(weight.grad.isfinite().all() for weight in model.parameters() if weight.grad is not None)


def _inputs_of(model: nn.Module) -> list[str]:
    return list(inspect.signature(model.forward).parameters)


def _with_image(text: Row, image: Row, token: int, num_tokens: int) -> Row:
    fills = {"input_ids": token, "attention_mask": 1, "labels": -100} | dict.fromkeys(_TOKEN_TYPES, 1)
    row = {
        key: torch.cat([values[:, :1], torch.full((1, num_tokens), fills[key]), values[:, 1:]], dim=1)
        for key, values in text.items()
    }
    return row | image | {"pixel_values": torch.randn_like(image["pixel_values"])}


@torch.no_grad()
def _uses_image(model: nn.Module, rows: list[Row]) -> bool:
    batch = collate(rows)
    try:
        loss = model(**batch).loss
        other = model(**batch | {"pixel_values": -batch["pixel_values"]}).loss
        return bool(loss.isfinite() and loss != other)
    except Exception:  # any model's own code may raise anything
        return False
