"""The options that several commands share."""

from __future__ import annotations

import math
import os
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from typer.core import TyperCommand

from jitquant._backend.torch import ENGINE_HELP, Engine
from jitquant.cli._layout import Layout

_TAKE_TWO = ("--call", "--validation-call")


class CommandWithCalls(TyperCommand):
    """Typer has no option that takes two values and can be repeated, so they are joined as METHOD=PATH."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        rest = iter(args)
        joined = (f"{arg}={'='.join(islice(rest, 2))}" if arg in _TAKE_TWO else arg for arg in rest)
        return super().parse_args(ctx, list(joined))


def share(text: str | None) -> float | None:
    """The value of --min-agreement."""
    if text is None:
        return None
    with suppress(ValueError):
        value = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
        if 0 <= value <= 1:
            return value
    raise typer.BadParameter(f"{text!r} is no share, such as 0.98 or 98%", param_hint="--min-agreement")


def threshold(text: str) -> float | None:
    """The value of --min-sqnr."""
    if text.lower() in ("off", "none"):
        return None
    try:
        if math.isfinite(value := float(text)):
            return value
    except ValueError:
        pass
    raise typer.BadParameter(f"{text!r} is neither a number of dB nor 'off'", param_hint="--min-sqnr")


def called_paths(calls: list[str] | None) -> list[Path]:
    """The PATH of each --call that has one."""
    paths = (call.partition("=")[2] for call in calls or ())
    return [Path(path) for path in paths if path and not path.startswith("--")]


def use_threads(count: int | None) -> None:
    if count:
        torch.set_num_threads(count)


INPUTS = typer.Option(
    "--inputs",
    metavar="PATH",
    help="Sample inputs: a .npy, .npz, .safetensors or .pt file, an image, a WAV file, or a folder.",
    rich_help_panel="Inputs",
)
InputsOption = Annotated[Path | None, INPUTS]
CallOption = Annotated[
    list[str] | None,
    typer.Option(
        "--call",
        metavar="METHOD PATH",
        help="Inputs for another method than forward, or for a submodule, in order. Can be repeated. "
        "The PATH of a method without arguments is -.",
        rich_help_panel="Inputs",
    ),
]
LabelsOption = Annotated[
    Path | None,
    typer.Option(
        "--labels",
        metavar="FILE",
        help="The true class of each input, to measure top-1 accuracy. By default, its subfolder.",
        rich_help_panel="Inputs",
    ),
]
LayoutOption = Annotated[
    Layout,
    typer.Option(
        "--layout",
        metavar="LAYOUT",
        help="What a call gets of a saved array x. batch: `x[i:i+1]`, stacked: `x[i]`, whole: `x`, "
        "unbatched: `x[None]`, auto: found by running the model.",
        rich_help_panel="Inputs",
    ),
]
BatchSizeOption = Annotated[
    int | None,
    typer.Option(
        "--batch-size",
        min=1,
        metavar="N",
        help="Rows a call. Implies --layout batch.",
        rich_help_panel="Inputs",
    ),
]
KeysOption = Annotated[
    str | None,
    typer.Option(
        "--keys",
        metavar="A,B",
        help="The saved names or positions to use, in the order of the model's arguments.",
        rich_help_panel="Inputs",
    ),
]
EngineOption = Annotated[
    Engine | None,
    typer.Option(
        "--engine",
        metavar="ENGINE",
        help=ENGINE_HELP,
    ),
]
ThreadsOption = Annotated[
    int | None,
    typer.Option(
        "--threads",
        min=1,
        max=os.cpu_count(),
        metavar="N",
        help="Threads to run and time the models on. By default, torch's choice.",
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON, and nothing else, on stdout.")]
ModelArgument = Annotated[Path, typer.Argument(metavar="MODEL", help="A TorchScript file.")]
