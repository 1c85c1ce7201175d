"""The option --task."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

import typer

from jitquant._base.errors import QuantizationError
from jitquant._judging.tasks import OPTIONS, TASKS, Task

TaskOption = Annotated[
    list[str] | None,
    typer.Option(
        "--task",
        metavar="TASK",
        help=f"What the model does, which decides how it is judged: {', '.join(TASKS)}. Options follow "
        "after commas, as in `detection,target=0.9,threshold=0.7`. `OUTPUT=TASK` is for one output, such as "
        "`1` or `step[0]`, and can be repeated.",
    ),
]


def read_tasks(texts: Sequence[str] | None) -> dict[str, Task]:
    """By output, where an empty name stands for the whole model."""
    tasks: dict[str, Task] = {}
    for text in texts or ():
        head, *options = (part.strip() for part in text.split(","))
        output, _, name = head.rpartition("=")
        try:
            if output in tasks:
                raise QuantizationError(
                    f"{output or 'the model'} has a task already: give each output its own, as in 0={name}"
                )
            tasks[output] = Task(name, **dict(map(_option, options)))
        except QuantizationError as error:
            raise typer.BadParameter(str(error), param_hint="--task") from None
    return tasks


def _option(text: str) -> tuple[str, Any]:
    key, _, value = (part.strip() for part in text.partition("="))
    if key not in ("target", *OPTIONS):
        raise QuantizationError(
            f"{text!r} is no option, such as target=0.9: they are target, {', '.join(OPTIONS)}"
        )
    try:
        if key == "axis":
            return key, int(value)
        return key, float(value.removesuffix("%")) / (100 if value.endswith("%") else 1)
    except ValueError:
        raise QuantizationError(f"{key} takes a {'whole ' * (key == 'axis')}number, not {value!r}") from None
