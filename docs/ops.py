"""Prints ops.md from the op table."""

from jitquant._base.extension import core

INTRO = """\
# Supported ops

The torch backend's ops, generated from the op table by `docs/ops.py`; the native backend has
[its own list](native.md#what-runs-in-the-runtime). An op that is not here runs in float.

In-place forms share the row of their op. `matmul`, `mm` and `addmm` with a constant weight, and torch's fused
attention ops, are first rewritten to `linear`. A guard can still leave an op in float, and then the report
gives the reason.

## With a kernel

A kernel that fuses takes in a following ReLU, ReLU6, hardtanh or clamp around zero; a scalar one takes only
ReLU. Convolution and table kernels have a suffix for their dimensions or width.

| Kernel | Ops | Fuses |
| --- | --- | --- |"""

OTHERS = {
    "exact": "Move or pick values, so they run on the int8 tensor",
    "inherit": "Stay in the range of their input",
    "fixed": "Have a range that is known beforehand",
    "metadata": "Read the shape of the int8 tensor",
    "like": "See a float tensor of that shape, with nothing dequantized",
}


def names(rows):
    return ", ".join(dict.fromkeys(f"`{row[0].split('::')[1].split('.')[0]}`" for row in rows))


def page():
    rows = core.op_table()
    lines = [INTRO]
    for kernel, fuses in {row[2]: row[3] for row in rows if row[2]}.items():
        lines.append(
            f"| `{kernel}` | {names(row for row in rows if row[2] == kernel)} | {'yes' if fuses else 'no'} |"
        )
    lines += ["", "## Without one", "", "| They | Ops |", "| --- | --- |"]
    lines += [f"| {text} | {names(row for row in rows if row[1] == rule)} |" for rule, text in OTHERS.items()]
    lines += [
        "",
        "Of the second and third rows, jitquant's own pipeline keeps upsampling, `leaky_relu` and average",
        "pools of up to 9 values in int8. The rest run in float, and their result gets a range of its own.",
    ]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page())
