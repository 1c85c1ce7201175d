"""Accuracy at default settings, by each model's task, on inputs that calibration did not see.

Exits with 1 if a model is under its floor.
"""

from __future__ import annotations

import io
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import decoders
import torch
import zoo
from torch import Tensor
from torch.jit import ScriptModule

import jitquant


@dataclass(frozen=True)
class Floor:
    agreement: float
    megabytes: float
    perplexity: float | None = None  # over float's
    seconds: float = float("inf")


FLOORS = {
    "effnet_b0": Floor(0.96, 6.5),
    "vit": Floor(0.97, 90),
    "wav2vec2": Floor(0.95, 100, seconds=120),
    "gpt2": Floor(0.72, 170, 1.06),
    "smollm": Floor(0.72, 175, 1.06),
}

Scores = Callable[[ScriptModule], Tensor]  # a row for each decision


def task(name: str, folder: Path | None) -> tuple[ScriptModule, list[Any], Scores, Tensor | None]:
    """The model, the inputs to calibrate on, how to score it, and the right tokens if it is a decoder."""
    if name not in decoders.REPOS:
        data = zoo.data(name, folder)

        def classes(module: ScriptModule) -> Tensor:
            return torch.cat([module(*args).flatten(0, -2) for args in data["eval"]])

        return torch.jit.load(zoo.build(name, folder)), data["calib"], classes, None

    calibration, texts = decoders.texts(name, folder)
    model = torch.jit.load(decoders.build(name, calibration[0]))

    def next_tokens(module: ScriptModule) -> Tensor:
        return torch.cat([module.prefill(ids)[0][0, :-1] for ids in texts])

    inputs = [call for ids in calibration for call in decoders.calls(model, ids)]
    return model, inputs, next_tokens, torch.cat([ids[0, 1:] for ids in texts])


@torch.no_grad()
def meets_floor(name: str, folder: Path | None) -> bool:
    """Prints the model's row."""
    model, inputs, scores, tokens = task(name, folder)
    start = time.process_time()
    result = jitquant.quantize(model, inputs)
    seconds = time.process_time() - start
    file = result.module.save_to_buffer()
    want, got = scores(model), scores(torch.jit.load(io.BytesIO(file)))

    floor, report = FLOORS[name], result.report
    agreement = (want.argmax(1) == got.argmax(1)).double().mean().item()
    met = agreement >= floor.agreement and len(file) <= 1e6 * floor.megabytes and seconds <= floor.seconds
    perplexity = ""
    if tokens is not None and floor.perplexity:
        before, after = (torch.nn.functional.cross_entropy(logits, tokens) for logits in (want, got))
        ratio = (after - before).exp().item()
        met, perplexity = met and ratio <= floor.perplexity, f"x{ratio:.3f}"
    speeds = ", ".join(
        f"{method.float_latency_ms / method.quantized_latency_ms:.1f}x" for method in report.methods
    )
    size = f"{report.float_bytes / 1e6:.1f} to {len(file) / 1e6:.1f}"
    row = [name, f"{agreement:.1%}", perplexity, size, speeds, f"{seconds:.0f}", "yes" if met else "no"]
    print("|", " | ".join(row), "|", flush=True)
    return met


if __name__ == "__main__":
    parser = zoo.argument_parser(__doc__, models=False)
    parser.add_argument("--model", action="append", choices=FLOORS, help="default: all")
    options = parser.parse_args()
    torch.set_num_threads(1)
    print("| Model | Agreement | Perplexity | MB | Speed | Seconds to quantize | Meets its floor |")
    print("| --- " * 7 + "|")
    verdicts = [meets_floor(name, options.data) for name in options.model or FLOORS]
    raise SystemExit(not all(verdicts))
