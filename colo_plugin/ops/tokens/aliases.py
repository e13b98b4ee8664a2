"""Keeps the gathered copies of a tensor and of its views equal to the local part, whichever of them is edited."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from colo_plugin.ops.tokens.collectives import Gather
from colo_plugin.ops.tokens.layout import TokenLayout
from colo_plugin.params.token_group import TokenGroup


@dataclass(eq=False)
class Gathered:
    local: torch.Tensor
    tokens: TokenLayout
    whole: torch.Tensor
    version: int  # of `whole`, when the two were last equal


class Aliases:
    """The shards that view one storage share it. It refers to none of them, so they die when the model drops them."""

    def __init__(self, group: TokenGroup) -> None:
        self.group = group
        self.copies: list[Gathered] = []

    def gather(self, local: torch.Tensor, tokens: TokenLayout, about: str) -> Gathered:
        self.group.note_gather(about)
        with torch.inference_mode(False), torch.enable_grad():  # it counts its edits, and serves any later grad mode
            whole = Gather.apply(local, tokens, self.group, about)
        self.copies.append(Gathered(local, tokens, whole, whole._version))
        return self.copies[-1]

    def take_edits(self) -> bool:
        """Returns whether a copy, or a view of one, had been edited."""
        edited = [copy for copy in self.copies if copy.whole._version != copy.version]
        for copy in edited:
            with torch.set_grad_enabled(copy.whole.requires_grad):
                copy.local.copy_(copy.tokens.part(copy.whole, self.group.ranks.index))
            copy.version = copy.whole._version
        if edited:
            self.spread_edit(but=edited[0] if len(edited) == 1 else None)
        return bool(edited)

    def spread_edit(self, but: Gathered | None = None) -> None:
        """The local part has changed, and the model may still hold views of the copies."""
        for copy in self.copies:
            if copy is not but:
                copy.whole.copy_(Gather.apply(copy.local, copy.tokens, self.group, "an edit"))
                copy.version = copy.whole._version
