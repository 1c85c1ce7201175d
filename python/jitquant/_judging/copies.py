"""Copies of samples, in which a tensor that several calls share is stored and counted once."""

from __future__ import annotations

from collections import Counter
from dataclasses import replace
from typing import TypeVar

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from jitquant._base.calls import Sample
from jitquant._base.trees import copied_with_flags, tensors_in

_Sample = TypeVar("_Sample", bound=Sample)


class Copies:
    """An iterator may fill one buffer again and again, so a tensor is shared only if its values are equal."""

    def __init__(self) -> None:
        self.bytes = 0
        self._by_source: dict[object, Tensor] = {}
        self._sources: dict[int, object] = {}
        self._uses: Counter[int] = Counter()

    def keep(self, sample: _Sample) -> _Sample:
        args, kwargs = tree_map_only(Tensor, self._keep, (sample.args, sample.kwargs))
        return replace(sample, args=args, kwargs=kwargs)

    def release(self, kept: Sample) -> None:
        for copy in tensors_in((kept.args, kept.kwargs)):
            self._uses[id(copy)] -= 1
            if not self._uses[id(copy)]:
                del self._uses[id(copy)]
                self.bytes -= copy.numel() * copy.element_size()
                if self._by_source.get(source := self._sources.pop(id(copy))) is copy:
                    del self._by_source[source]

    def _keep(self, tensor: Tensor) -> Tensor:
        source: object = object()
        if tensor.layout == torch.strided and not tensor.is_nested:
            source = tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype, tensor.requires_grad
        copy = self._by_source.get(source)
        if copy is None or not torch.equal(copy, tensor):
            copy = self._by_source[source] = copied_with_flags(tensor)
            self._sources[id(copy)] = source
            self.bytes += tensor.numel() * tensor.element_size()
        self._uses[id(copy)] += 1
        return copy
