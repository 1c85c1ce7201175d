"""Language models on each backend: perplexity, agreement, size, and the time of a step.

    python benchmarks/decoding.py --data FOLDER [--model NAME]

Default settings, one thread, and texts that calibration did not see. Exits with 1 if a floor is missed.
"""

import sys
import time
import warnings

import decoders
import torch
import zoo
from limits import limits
from measure import in_turns, machine, megabytes, print_header, print_row

import jitquant

VARIANTS = {"torch": {}, "native": {"backend": "native"}, "native4": {"backend": "native", "weight_bits": 4}}
# The most perplexity over float's, the least agreement, and the most megabytes.
FLOORS = {
    "gpt2": {"torch": (1.06, 0.72, 170), "native": (1.05, 0.80, 135), "native4": (1.10, 0.73, 100)},
    "smollm": {"torch": (1.06, 0.72, 175), "native": (1.03, 0.87, 145), "native4": (1.10, 0.77, 103)},
}
STEP_FLOORS = {"native": ("torch", 1.2), "native4": ("native", 1.15)}


def missed_floors(name, folder):
    """Prints the model's rows too."""
    calibration, texts = decoders.texts(name, folder)
    files, seconds = {"float": decoders.build(name, calibration[0])}, {}
    model = torch.jit.load(files["float"])
    inputs = [call for ids in calibration for call in decoders.calls(model, ids)]
    for variant, options in VARIANTS.items():
        start = time.process_time()
        result = jitquant.quantize(model, inputs, **options)
        seconds[variant], files[variant] = time.process_time() - start, zoo.result_path(name, variant)
        result.module.save(files[variant])

    models = {variant: torch.jit.load(path) for variant, path in files.items()}
    prefill, step = (
        in_turns(
            {variant: getattr(each, call.method) for variant, each in models.items()}, [call.args] * 2, 5
        )
        for call in decoders.calls(model, texts[0])
    )
    logits = {
        variant: torch.cat([each.prefill(ids)[0][0, :-1] for ids in texts])
        for variant, each in models.items()
    }
    following = torch.cat([ids[0, 1:] for ids in texts])
    losses = {
        variant: torch.nn.functional.cross_entropy(scores, following) for variant, scores in logits.items()
    }
    for variant, path in files.items():
        ratio, size = (losses[variant] - losses["float"]).exp().item(), megabytes(path)
        agreement = (logits[variant].argmax(1) == logits["float"].argmax(1)).double().mean().item()
        times = f"{prefill[variant]:.1f}", f"{step[variant]:.1f}", f"{size / step[variant]:.1f}"
        print_row(
            name,
            variant,
            f"x{ratio:.3f}",
            f"{agreement:.1%}",
            f"{size:.1f}",
            *times,
            f"{seconds.get(variant, 0):.0f}",
        )
        most_ratio, least_agreement, most_size = FLOORS[name].get(variant, (1, 1, size))
        if ratio > most_ratio or agreement < least_agreement or size > most_size:
            yield f"{name}, {variant}: perplexity, agreement or size"
    for variant, (slower, floor) in STEP_FLOORS.items():
        if step[slower] < floor * step[variant]:
            yield f"{name}, {variant}: a step is under {floor}x as fast as {slower}'s"


@torch.no_grad()
def main():
    parser = zoo.argument_parser(__doc__, models=False)
    parser.add_argument("--model", action="append", choices=FLOORS, help="default: all")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    print(f"{machine()}. One thread reads memory at {limits().bytes / 1e9:.1f} GB/s.")
    print_header(
        "Model",
        "File",
        "Perplexity",
        "Agreement",
        "MB",
        "Prefill, ms",
        "Step, ms",
        "GB/s",
        "Seconds to quantize",
    )
    sys.exit(
        "\n".join(floor for name in options.model or FLOORS for floor in missed_floors(name, options.data))
        or None
    )


if __name__ == "__main__":
    main()
