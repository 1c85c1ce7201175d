"""Users' qconfigs, as the scripted observers that the core takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch
from torch.ao.quantization.observer import PlaceholderObserver
from torch.ao.quantization.qconfig import QConfig

from jitquant._base.errors import QuantizationError
from jitquant._base.modules import unwrap

QConfigDict = Mapping[str, QConfig | None]


def script_qconfig(qconfig: QConfig) -> QConfig:
    """The qconfig with each of its observers made and compiled."""
    if not hasattr(qconfig, "activation") or not hasattr(qconfig, "weight"):
        raise QuantizationError(f"a qconfig must be a QConfig or None, not {type(qconfig).__name__}")
    return QConfig(activation=_script_observer(qconfig.activation), weight=_script_observer(qconfig.weight))


def script_qconfig_dict(qconfig_dict: QConfigDict) -> dict[str, QConfig | None]:
    """`script_qconfig` for each value that is not None."""
    if not isinstance(qconfig_dict, Mapping):
        raise QuantizationError(
            f"qconfig_dict must map module paths to qconfigs, such as {{'': qconfig}}, "
            f"not be a {type(qconfig_dict).__name__}"
        )
    for key in qconfig_dict:
        if not isinstance(key, str):
            raise QuantizationError(f"the keys of qconfig_dict must be module paths (str), not {key!r}")
    # Paths that share a qconfig share its observers too, so the core knows that their ranges agree.
    distinct = {id(qconfig): qconfig for qconfig in qconfig_dict.values() if qconfig is not None}
    scripted = {key: script_qconfig(qconfig) for key, qconfig in distinct.items()}
    return {path: scripted.get(id(qconfig)) for path, qconfig in qconfig_dict.items()}


def observer_pairs(qconfig_dict: QConfigDict) -> dict[str, tuple[Any, Any] | None]:
    scripted = script_qconfig_dict(qconfig_dict)
    return {
        path: (qconfig.activation, qconfig.weight) if qconfig else None for path, qconfig in scripted.items()
    }


def _script_observer(factory: Any) -> Any:
    if isinstance(factory, torch._C.ScriptModule):
        return factory
    observer = torch.nn.Identity() if factory is None else factory()
    if isinstance(observer, torch.nn.Identity):  # how older dynamic qconfigs say "no observer"
        observer = PlaceholderObserver(dtype=torch.quint8, is_dynamic=True)
    try:
        return unwrap(torch.jit.script(observer))
    except Exception as error:
        name = type(observer).__name__
        raise QuantizationError(
            f"the qconfig's observer {name} does not compile as TorchScript: {error}"
        ) from error
