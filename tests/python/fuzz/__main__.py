"""Run many seeds, and print each failing program. A crash or a hang counts as a failure of its seed."""

import argparse
import importlib
import multiprocessing
import re
import sys
import warnings

import torch

from fuzz import differential, flows, networks
from fuzz.program import program

BATCH = 100  # TorchScript never frees compiled classes, so a worker does not live long


def work(jobs, make, check, pipe):
    """Send the program's text as each job starts, then its failure, or None."""
    current = None
    for seed, flow in jobs:
        try:
            if current is None or current.seed != seed:
                current = None
                current = make(seed)
        except Exception as error:
            pipe.send("")
            pipe.send(f"the generator failed: {error}")
            continue
        pipe.send(str(current))
        try:
            check(current, flow)
            pipe.send(None)
        except Exception as error:
            pipe.send(f"{type(error).__name__}: {error}")


def outcomes(jobs, make, check, timeout):
    """Yield (job, program text, failure or None), and start a new worker whenever one dies."""
    context = multiprocessing.get_context("fork")
    while jobs:
        batch = jobs[:BATCH]
        reader, writer = context.Pipe(duplex=False)
        worker = context.Process(target=work, args=(batch, make, check, writer), daemon=True)
        worker.start()
        writer.close()
        for job in batch:
            jobs, messages = jobs[1:], []
            try:
                while len(messages) < 2 and reader.poll(timeout):
                    messages.append(reader.recv())
                death = f"no answer in {timeout} s"
            except EOFError:
                worker.join()
                death = f"crashed with exit code {worker.exitcode}"
            if len(messages) < 2:
                yield job, "".join(messages), death
                break
            yield job, *messages
        worker.kill()
        worker.join()


def seed_range(text):
    first, _, stop = text.partition(":")
    return range(int(first), int(stop) if stop else int(first) + 1)


def main():
    parser = argparse.ArgumentParser(prog="python -m fuzz", description=__doc__)
    parser.add_argument("--seeds", type=seed_range, default=range(300), help="FIRST:STOP, or one seed")
    parser.add_argument(
        "--ops", nargs="?", const="", metavar="REGEX", help="single ops, of all rows or those that match"
    )
    parser.add_argument(
        "--networks", action="store_true", help="networks of parts that fuse, at several sizes"
    )
    parser.add_argument("--flows", nargs="+", help="default: the main ones, and most others in turn")
    parser.add_argument("--timeout", type=int, default=60, help="seconds allowed for one flow of one program")
    parser.add_argument("--brief", action="store_true", help="one line for each failure, and no source")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)

    suite, make, seeds = flows, program, options.seeds
    if options.networks:
        suite, make = networks, networks.network
    elif options.ops is not None:
        suite, make = differential, differential.case
        seeds = [seed for seed in seeds if re.search(options.ops, differential.row_of(seed))]
    if not set(options.flows or []) <= set(suite.FLOWS):
        parser.error(f"the flows are {', '.join(suite.FLOWS)}")
    jobs = [(seed, flow) for seed in seeds for flow in options.flows or suite.flows_for(seed)]
    if any(flow in ("onnx", "exported") for _, flow in jobs):
        importlib.import_module("jitquant.fx._onnx.convert")  # once, and not in each worker
    failed = set()
    for (seed, flow), text, failure in outcomes(jobs, make, suite.check, options.timeout):
        if failure is None:
            continue
        if seed not in failed and not options.brief:
            print(f"\n{text}")
        failed.add(seed)
        detail = failure.strip().splitlines()[-1][:200] if options.brief else failure
        print(f"FAIL seed {seed}, {flow}: {detail}", flush=True)
    print(f"{len(seeds)} programs, {len(failed)} failed: {sorted(failed)}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
