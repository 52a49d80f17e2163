"""List the public names of the outboard that is installed. At a release, they join `names.txt`."""

import inspect
import re
import tomllib


def commands(load, names):
    def walk(name, command):
        yield name
        for parameter in command.params:
            flags = () if getattr(parameter, "hidden", False) else parameter.opts
            yield from (f"{name} {flag}" for flag in flags if flag.startswith("-"))
        for own, child in getattr(command, "commands", {}).items():
            yield from walk(f"{name} {own}", child)

    for name in names:
        yield from walk(name, load(name))
    yield from walk("lease", load("lease", ["list"]))


def python_names():
    import torch

    import outboard
    import rgpu

    for title, module in (("outboard", outboard), ("rgpu", rgpu), ("torch.rgpu", torch.rgpu)):
        for name in module.__all__:
            yield f"{title}.{name}"
            if inspect.isfunction(value := getattr(module, name)):
                parameters = enumerate(inspect.signature(value).parameters.values())
                for place, each in parameters:
                    yield f"{title}.{name}({each.name})"
                    if each.kind is each.POSITIONAL_OR_KEYWORD:
                        yield f"{title}.{name}({each.name} at {place})"
    yield from (f"rgpu.stats()[{key}]" for key in rgpu.stats())
    for owner in (torch.Tensor, torch.nn.Module):
        yield from (f"{owner.__name__}.{name}" for name in dir(owner) if name.endswith("rgpu"))
    yield from (f"RemoteError.{name}" for name in vars(rgpu.RemoteError) if name[0] != "_")


def scripts(root):
    project = tomllib.loads((root / "pyproject.toml").read_text())
    return [*project["project"]["scripts"], *project["tool"]["setuptools"]["script-files"]]


def documented_variables(root):
    table = (root / "docs/reference.md").read_text().partition("## Variables")[2]
    cells = re.findall(r"(?m)^\| ([^|]+)\|", table.partition("## Files")[0])
    return re.findall(r"`([A-Z_0-9]+)`", " ".join(cells))
