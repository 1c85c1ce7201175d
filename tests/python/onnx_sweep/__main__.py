"""Runs the cases, and prints each that differs from torch or is refused against expectation."""

import argparse
import gc
import re
import sys
import time

import torch

from jitquant.fx._onnx.swept_ops import SWEPT_OPS
from onnx_sweep.cases import CASES
from onnx_sweep.compare import Sweep

CASES_IN_A_MODULE = 24


def modules(cases):
    """A refusal would cost the other cases of its module a second export."""
    usual = [case for case in cases if not case.may_be_refused]
    yield from (usual[i : i + CASES_IN_A_MODULE] for i in range(0, len(usual), CASES_IN_A_MODULE))
    yield from ([case] for case in cases if case.may_be_refused)


def main():
    parser = argparse.ArgumentParser(prog="python -m onnx_sweep", description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="only the cases that match this regex")
    parser.add_argument(
        "--seeds", type=int, default=3, help="how many inputs for each kind of size and value"
    )
    options = parser.parse_args()
    torch.set_num_threads(1)

    cases = [case for case in CASES if re.search(options.pattern, str(case))]
    sweep = Sweep(range(options.seeds))
    for module in modules(cases):
        sweep.run(module)
        gc.freeze()  # Each full collection would walk all of torch's objects again.
        for case in module:
            if case in sweep.faults:
                print(f"FAIL {case}\n    {sweep.faults[case][:500]}", flush=True)

    unlisted = sweep.ops - SWEPT_OPS
    untried = set() if options.pattern else SWEPT_OPS - sweep.ops
    if unlisted:
        print("FAIL not in SWEPT_OPS:", *sorted(unlisted))
    if untried:
        print("FAIL in SWEPT_OPS, but in no case:", *sorted(untried))
    print(
        f"{len(cases)} cases of {len(sweep.ops)} ops, {sweep.comparisons} comparisons, "
        f"{len(sweep.refusals)} refused as expected, {len(sweep.faults)} failed, "
        f"in {time.process_time():.0f} s of CPU time"
    )
    return 1 if sweep.faults or unlisted or untried else 0


if __name__ == "__main__":
    sys.exit(main())
