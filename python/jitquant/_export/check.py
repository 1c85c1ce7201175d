"""Runs an export on the example, and compares it with the module that it came from."""

from __future__ import annotations

import math
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.jit import ScriptModule
from torch.utils._pytree import tree_leaves

from jitquant._base.errors import QuantizationError, gist
from jitquant._base.notes import quietly
from jitquant._base.state import preserved
from jitquant._base.trees import copied
from jitquant._export.loaded import Export
from jitquant._judging.outputs import outline
from jitquant.fx._aten.ops import names
from jitquant.fx._script.convert import is_quantized, read_script
from jitquant.fx._script.ir import walk

# SQNR against the module, in dB. Int8 kernels round some values the other way, and later layers pass that on.
_FLOAT_AGREES, _QUANTIZED_AGREES, _QUANTIZED_IS_WRONG = 40, 20, 6
# With fewer values, one step of a quantized output can be all of its signal.
_FEWEST_FOR_A_VERDICT = 16
_NEGLIGIBLE_ERROR = 1e-5
# After one of these, a tie or a rounding error can change a result entirely, and its shape too.
_DISCONTINUOUS = names("""
    argmax argmin max min sort argsort topk kthvalue nonzero gt ge lt le sign round floor ceil bucketize
    searchsorted _unique2 max_pool1d_with_indices max_pool2d_with_indices max_pool3d_with_indices
""")


def check_on_example(export: Export, module: ScriptModule, example: tuple[Any, ...]) -> None:
    """Raises QuantizationError if the results differ, and only warns where rounding may be the cause."""
    with preserved(module) as running, torch.no_grad(), quietly():
        generator = torch.get_rng_state()
        expected = tree_leaves(running(*copied(example)))
        is_random = not torch.equal(generator, torch.get_rng_state())
    try:
        with torch.random.fork_rng(devices=[]), torch.no_grad():
            actual = tree_leaves(export(*copied(example)))
    except RuntimeError as error:
        raise QuantizationError(
            f"in {export.runtime}, the export fails on the example: {gist(error)}"
        ) from None
    if len(actual) != len(expected):
        raise QuantizationError(
            f"in {export.runtime}, the export has {len(actual)} outputs, and the module {len(expected)}"
        )

    script = read_script(module)
    rounds = is_quantized(script)
    jumps = any(
        step.kind.removeprefix("aten::") in _DISCONTINUOUS and not script.tensors.isdisjoint(step.outputs)
        for step in walk(script.body)
    )
    for index, (want, got) in enumerate(zip(expected, actual, strict=True)):
        if not isinstance(want, Tensor | int | float):
            continue
        subject = f"in {export.runtime}, output {index} of the export"
        if isinstance(want, Tensor):
            want = want.dequantize() if want.is_quantized else want
            if (got.dtype, got.dim()) != (want.dtype, want.dim()):
                raise QuantizationError(f"{subject} is {outline(got)}, and the module's is {outline(want)}")
        want, got = torch.as_tensor(want), torch.as_tensor(got)
        if is_random:
            continue
        if got.shape != want.shape:
            _report(f"{subject} is {outline(got)}, and the module's is {outline(want)}", may_be_sound=jumps)
        elif (sqnr := _sqnr(want, got)) < (_QUANTIZED_AGREES if rounds else _FLOAT_AGREES):
            is_noise = sqnr >= _QUANTIZED_IS_WRONG or (
                want.numel() < _FEWEST_FOR_A_VERDICT and sqnr > -math.inf
            )
            _report(
                f"{subject} differs from the module's on the example (SQNR {sqnr:.1f} dB)",
                may_be_sound=jumps or (rounds and is_noise),
            )


def _report(difference: str, *, may_be_sound: bool) -> None:
    if not may_be_sound:
        raise QuantizationError(difference)
    warnings.warn(f"{difference}. Rounding may be the cause: compare them on your data", stacklevel=4)


def _sqnr(want: Tensor, got: Tensor) -> float:
    """Equal infinities are no error, nor is any value where the module gives NaN."""
    wide = torch.complex128 if want.is_complex() else torch.float64
    want, got = want.to(wide), got.to(wide)
    errors = (want - got)[(want != got) & ~want.isnan()].abs()
    if not errors.isfinite().all():
        return -math.inf
    if not (errors > _NEGLIGIBLE_ERROR).any():
        return math.inf
    signal = max(float(want[want.isfinite()].norm()), _NEGLIGIBLE_ERROR)
    return 20 * math.log10(signal / float(errors.norm()))
