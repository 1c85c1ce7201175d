"""The `jitquant` command."""

from __future__ import annotations

import sys
from importlib import metadata
from typing import Annotated

import torch
import typer

from jitquant.cli._compare import compare
from jitquant.cli._demo import demo
from jitquant.cli._inspect import inspect
from jitquant.cli._options import CommandWithCalls
from jitquant.cli._profile import profile
from jitquant.cli._quantize import quantize
from jitquant.cli._streams import own_streams
from jitquant.cli._terminal import ExitCode

__all__ = ["main"]


def _show_version(asked: bool) -> None:
    if asked:
        try:
            version = metadata.version("jitquant")
        except metadata.PackageNotFoundError:
            version = "(not installed)"
        print(f"jitquant {version}, torch {torch.__version__}")
        raise typer.Exit


def _root(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show the versions.")
    ] = False,
) -> None:
    """int8 quantization for TorchScript models.

    Loading a TorchScript file runs its code, so use models that you trust.
    """


def main() -> None:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,
        rich_markup_mode="markdown",
        context_settings={"help_option_names": ["-h", "--help"]},
        epilog="Exit codes: 0 done, 1 target missed, 2 bad arguments or files, 3 a bug, 130 interrupted.",
    )
    app.callback()(_root)
    for command in (quantize, inspect, compare, profile, demo):
        app.command(cls=CommandWithCalls)(command)
    try:
        with own_streams():
            app(prog_name="jitquant")
    except OSError as error:  # those of a command's own work do not get this far
        print(f"Error: cannot write to stdout: {error.strerror}", file=sys.stderr)
        sys.exit(ExitCode.BAD_INPUT)
