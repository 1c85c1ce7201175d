"""The tensors that a module holds, and the memory that they take."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from jitquant._base.state import attributes
from jitquant._base.trees import tensors_in

_COPIES_IN_SAVING = 3


def bytes_by_module(module: Any) -> Counter[str]:
    """Of the attributes under a C++ module, by path. Tied weights count for the first that has them."""
    sizes: Counter[str] = Counter()
    seen = set()
    for slot in attributes(module):
        try:
            value = slot.owner.getattr(slot.name)
        except RuntimeError:
            continue  # an object of a script class
        for leaf in tensors_in(value):
            if leaf.layout == torch.strided:
                storage = leaf.untyped_storage()
                if storage.data_ptr() not in seen:
                    seen.add(storage.data_ptr())
                    sizes[slot.module_path] += storage.nbytes()
    return sizes


def constant_tensors(module: Any) -> Iterator[Tensor]:
    """Those in the code of a C++ module, where freezing puts the weights."""
    for name in module._method_names():
        for node in module._get_method(name).graph.findAllNodes("prim::Constant"):
            if node.hasAttribute("value") and node.kindOf("value") == "t":
                yield node.t("value")


def require_room_to_save(module: Any) -> None:
    """Raises if memory is short for saving a C++ module, where torch's writer would abort the process."""
    storages = (x.untyped_storage() for x in constant_tensors(module) if x.layout == torch.strided)
    constants = {storage.data_ptr(): storage.nbytes() for storage in storages}
    needed = _COPIES_IN_SAVING * (bytes_by_module(module).total() + sum(constants.values()))
    try:
        torch.empty(needed, dtype=torch.uint8)  # never touched, so it costs nothing
    except RuntimeError:
        raise MemoryError(f"saving the model takes another {needed / 1e6:.0f} MB") from None
