"""The float model, in the form in which other modules are compared with it."""

from __future__ import annotations

from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from torch.jit import ScriptModule

from jitquant._base.calls import Sample, bound_method, submodules
from jitquant._base.errors import QuantizationError, gist
from jitquant._base.extension import core
from jitquant._base.modules import unwrap, wrap
from jitquant._base.notes import quietly
from jitquant._base.state import preserved
from jitquant._base.trees import copied, copied_with_flags, tensors_in


@dataclass(frozen=True)
class OutputFacts:
    """What the code shows of one output; see csrc/pipeline/survey.h."""

    method: str = ""
    position: Sequence[str] = ()
    kind: str = "values"
    axis: int = -1
    is_selected: bool = False


class Reference:
    """`module` is in eval mode, and runs on the CPU."""

    def __init__(self, model: ScriptModule, keep: Iterable[str] = ()) -> None:
        ported, self.has_state, self.differentiates, outputs = core.survey(unwrap(model), list(keep))
        self.module = _in_eval_mode(model) if ported is None else wrap(ported)
        self.outputs = [OutputFacts(*row) for row in outputs]

    def facts_of(self, methods: Container[str]) -> list[OutputFacts]:
        return [fact for fact in self.outputs if fact.method in methods]

    def call(self, module: nn.Module, sample: Sample) -> Any:
        """One result of this or another module, copied, as a module may return state that it overwrites."""
        args, kwargs = copied_with_flags((sample.args, sample.kwargs))
        with quietly(), torch.set_grad_enabled(self.differentiates):
            return copied(bound_method(module, sample.method)(*args, **kwargs))

    def checked_call(self, module: nn.Module, sample: Sample) -> Any:
        """For a module that should take any valid input."""
        try:
            return self.call(module, sample)
        except (RuntimeError, torch.jit.Error, TypeError, IndexError, ValueError) as error:
            tensors = tensors_in((sample.args, sample.kwargs))
            given = ", ".join(f"{str(t.dtype).removeprefix('torch.')} {list(t.shape)}" for t in tensors[:8])
            subject = "the model" if sample.method == "forward" else f"the model's {sample.method}"
            raise QuantizationError(
                f"{subject} rejects {sample.origin} ({given or 'no tensors'}): {gist(error)}"
            ) from None

    def results(self, samples: Iterable[Sample]) -> list[Any]:
        """Its own, in order. The samples and the module's state are left as they were."""
        with preserved(self.module) as running:
            return [self.checked_call(running, sample) for sample in samples]


def _in_eval_mode(model: ScriptModule) -> ScriptModule:
    parts = submodules(model._c).values()
    if not any(part.hasattr("training") and part.getattr("training") for part in parts):
        return model
    return wrap(model._c.__deepcopy__({})).eval()
