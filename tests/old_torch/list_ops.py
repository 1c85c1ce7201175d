"""Prints the ops of the running torch. Under the oldest, that is jitquant's oldest_torch_ops.txt."""

from collections import defaultdict

import torch


def listing():
    """A line for each op, with `overload:count` for the arguments of each overload."""
    overloads = defaultdict(set)
    for schema in torch._C._jit_get_all_schemas():
        if schema.name.startswith(("aten::", "prim::", "quantized::")):
            overloads[schema.name].add(f"{schema.overload_name}:{len(schema.arguments)}")
    return "".join(" ".join([op, *sorted(overloads[op])]) + "\n" for op in sorted(overloads))


if __name__ == "__main__":
    print(listing(), end="")
