"""Peak resident memory of quantize_dynamic_jit beside torch's, each in a fresh process. Linux only.

    python benchmarks/memory.py [--data FOLDER] [MODEL ...]

The default model is distilbert. The peak includes Python, torch and the loaded float model.
"""

import argparse
import importlib
import json
import time
import warnings

import torch
import zoo
from measure import in_fresh_process, machine, print_header, print_row, resident_megabytes
from torch.ao.quantization import default_dynamic_qconfig

APIS = {"torch": "torch.ao.quantization", "jitquant": "jitquant"}


def measure(tool, name):
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    api = importlib.import_module(APIS[tool])
    imported = resident_megabytes()
    model = torch.jit.load(zoo.build(name))
    loaded, start = resident_megabytes(), time.process_time()
    api.quantize_dynamic_jit(model, {"": default_dynamic_qconfig})
    return imported, loaded, resident_megabytes(peak=True), time.process_time() - start


def main():
    parser = zoo.argument_parser(__doc__)
    parser.add_argument("--child", choices=APIS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.child:
        print(json.dumps(measure(options.child, *options.models)))
        return
    print(machine())
    print_header("Model", "Tool", "After imports, MB", "After loading, MB", "Peak, MB", "Seconds")
    for name in options.models or ["distilbert"]:
        zoo.build(name, options.data)
        for tool in APIS:
            *sizes, seconds = in_fresh_process(__file__, "--child", tool, name)
            print_row(name, tool, *map(round, sizes), f"{seconds:.1f}")


if __name__ == "__main__":
    main()
