"""Language models on each backend: perplexity, agreement, size, and the time of a step.

    python benchmarks/decoding.py --data FOLDER [--model NAME] [--gguf FILE]

Default settings, and texts that calibration did not see. Exits with 1 if a floor is missed. Each --gguf is
timed with llama.cpp's llama-bench, which must be on the PATH.
"""

import json
import statistics
import subprocess
import sys
import time
import warnings
from pathlib import Path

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
# GPT-2 has only 1,024 positions.
CONTEXTS = {"gpt2": (64, 512), "smollm": (64, 512, 2048)}
# A step of the 8-bit file with its cache in place, at 2,048 tokens over that at 64.
MAX_SLOWDOWN = 1.9
# in_turns makes this many calls, given three inputs and no time. They lie evenly around the context.
STEPS = 30


def in_place(variant):
    return f"{variant}_in_place"


def stepper(model, tokens):
    """Each call continues from the cache of the one before, as generating does."""
    token = torch.zeros(1, 1, dtype=torch.long)
    past = tuple(part.repeat(1, 1, tokens, 1) for part in model.prefill(token)[1])

    def step():
        nonlocal past
        past = model.step(token, past)[1]

    return step


def missed_context_floors(name, threads):
    """Prints the model's rows too."""
    variants = [each for variant in ("native", "native4") for each in (variant, in_place(variant))]
    models = {variant: torch.jit.load(zoo.result_path(name, variant)) for variant in variants}
    torch.set_num_threads(threads)
    steppers = {
        (variant, n): stepper(models[variant], n - STEPS // 2) for variant in variants for n in CONTEXTS[name]
    }
    times = in_turns(steppers, [()] * 3, 0, threads)
    for variant in variants:
        print_context_row(name, variant, threads, [times[variant, n] for n in CONTEXTS[name]])
    short, long = (times.get((in_place("native"), n), 0) for n in (64, 2048))
    if threads == 1 and long > MAX_SLOWDOWN * short:
        yield f"{name}: with the cache in place, a step at 2,048 tokens takes {long / short:.2f}x one at 64"


def print_context_row(name, variant, threads, times):
    cells = [f"{each:.1f}" for each in times] + [""] * (3 - len(times))
    print_row(name, variant, threads, *cells, f"{times[-1] / times[0]:.2f}")


def llama_cpp_steps(path, threads):
    """Milliseconds on the wall clock, so the machine must be idle."""
    depths = ",".join(str(n - STEPS // 2) for n in CONTEXTS["smollm"])
    command = ["llama-bench", "-m", path, "-t", threads, "-p", 0, "-n", STEPS, "-d", depths, "-o", "json"]
    runs = json.loads(subprocess.run(list(map(str, command)), check=True, capture_output=True).stdout)
    return [statistics.median(run["samples_ns"]) / STEPS / 1e6 for run in runs]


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
        if options.get("backend") == "native":
            same_layers = {"recipe": result.report.recipe, "min_sqnr": None}
            result = jitquant.quantize(model, inputs, cache_in_place=True, **same_layers, **options)
            result.module.save(zoo.result_path(name, in_place(variant)))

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
    parser.add_argument("--gguf", action="append", type=Path, default=[], help="a model for llama.cpp")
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
    names = options.model or FLOORS
    missed = [floor for name in names for floor in missed_floors(name, options.data)]
    print_header("Model", "File", "Threads", "Step at 64 tokens, ms", "At 512", "At 2,048", "Last over first")
    for threads in (1, 2):
        missed += [floor for name in names for floor in missed_context_floors(name, threads)]
        for path in options.gguf:
            print_context_row(path.stem, "llama.cpp", threads, llama_cpp_steps(path, threads))
    sys.exit("\n".join(missed) or None)


if __name__ == "__main__":
    main()
