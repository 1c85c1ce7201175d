"""Prints api.md from the public modules' signatures and docstrings."""

import ast
import dataclasses
import importlib
import inspect
import re
import textwrap

MODULES = ["jitquant", "jitquant.runtime", "jitquant.ondevice", "jitquant.fx", "jitquant.passes"]
INTRO = """\
# API reference

Generated from the docstrings by `docs/api.py`. What is not on this page is private."""
LINE_LENGTH = 100


def signature(function, name):
    """As the source spells it, but without `self`."""
    node = ast.parse(textwrap.dedent(inspect.getsource(function))).body[0]
    parameters = [
        str(parameter.replace(annotation=parameter.empty, default=parameter.empty))
        + (f": {parameter.annotation}" if parameter.annotation is not parameter.empty else "")
        + (f" = {parameter.default!r}" if parameter.default is not parameter.empty else "")
        for parameter in inspect.signature(function).parameters.values()
    ]
    if node.args.kwonlyargs and not node.args.vararg:
        parameters.insert(len(node.args.posonlyargs) + len(node.args.args), "*")
    parameters = [parameter for parameter in parameters if parameter not in ("self", "cls")]
    result = f" -> {ast.unparse(node.returns)}" if node.returns and node.name != "__init__" else ""
    line = f"{name}({', '.join(parameters)}){result}"
    if len(line) <= LINE_LENGTH:
        return line
    return "\n".join([f"{name}(", *(f"    {parameter}," for parameter in parameters), f"){result}"])


def cell(text):
    return " ".join(text.split()).replace("|", "\\|")


def as_markdown(docstring):
    """Args and Raises become tables, and Returns a sentence."""

    def table(block):
        heading = "| Argument | Meaning |" if block[1] == "Args" else "| Raises | If |"
        entries = re.findall(r"^    (\w+): (.*(?:\n        .*)*)", block[2], re.MULTILINE)
        return "\n".join([heading, "| --- | --- |", *(f"| `{a}` | {cell(b)} |" for a, b in entries)])

    docstring = re.sub(r"^(Args|Raises):((?:\n    .*)+)", table, docstring, flags=re.MULTILINE)
    return re.sub(r"^Returns:\n +", "Returns: ", docstring, flags=re.MULTILINE)


def records_in(cls):
    """The dataclasses that a dataclass holds, at any depth."""
    for field in dataclasses.fields(cls) if dataclasses.is_dataclass(cls) else ():
        for name in re.findall(r"\w+", field.type):
            if dataclasses.is_dataclass(record := getattr(inspect.getmodule(cls), name, None)):
                yield record
                yield from records_in(record)


def members(cls):
    """A row for each field, with the comment on its line, and for each method and property."""
    if dataclasses.is_dataclass(cls) and "Args:" not in cls.__doc__:
        comments = dict(re.findall(r"^    (\w+): .*?  # (.*)$", inspect.getsource(cls), re.MULTILINE))
        for field in dataclasses.fields(cls):
            if not field.name.startswith("_"):
                yield f"{field.name}: {field.type}", comments.get(field.name, "")
    for name, member in vars(cls).items():
        function = getattr(member, "fget", None) or getattr(member, "__func__", member)
        if not name.startswith("_") and inspect.isfunction(function):
            spelling = name if isinstance(member, property) else signature(function, name)
            yield spelling, function.__doc__ or ""


def section(name, item):
    parts = [f"### `{name}`"]
    if inspect.isfunction(item):
        parts.append(f"```\n{signature(item, name)}\n```")
    elif "__init__" in vars(item) and not dataclasses.is_dataclass(item):
        parts.append(f"```\n{signature(item.__init__, name)}\n```")
    if not item.__doc__.startswith(f"{name}("):  # a dataclass without a docstring has its signature there
        parts.append(as_markdown(inspect.cleandoc(item.__doc__)))
    rows = [f"| `{cell(a)}` | {cell(b)} |" for a, b in (members(item) if inspect.isclass(item) else ())]
    if rows:
        parts.append("\n".join(["| Member | Meaning |", "| --- | --- |", *rows]))
    return parts


def page():
    parts, public = [INTRO], []
    for module in map(importlib.import_module, MODULES):
        parts += [f"## `{module.__name__}`", inspect.getdoc(module)]
        for name in sorted(module.__all__, key=lambda name: (name != "quantize", name[0].isupper(), name)):
            if not inspect.ismodule(item := getattr(module, name)):
                parts += section(name, item)
                public.append(item)
    parts.append("## Records in reports and profiles")
    for record in dict.fromkeys(record for item in public for record in records_in(item)):
        if record not in public:
            parts += section(record.__name__, record)
    return "\n\n".join(parts)


if __name__ == "__main__":
    print(page())
