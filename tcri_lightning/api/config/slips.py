"""jsonargparse's nested complaints, reworded as a cause and a remedy."""

import difflib
import re
from collections.abc import Collection

from tcri_lightning import algorithms, datamodules
from tcri_lightning.errors import listing, unknown

_BASES = ("Algorithm", "PenalizedAlgorithm", "Envs", "MultiEnvDataModule", "Rows")
_CLASSES = {"model": algorithms.__all__, "data": datamodules.__all__}
_KINDS = {
    "list": "a list in brackets and quotes, such as '[a, b]'",
    "tuple": "a list in brackets and quotes, such as '[1, 2]'",
    "int": "a whole number",
    "float": "a number",
    "bool": "true or false",
    "str": "text (in YAML, put it in quotes)",
    "dict": "names and values, such as '{width: 64}'",
}


def _no_option(name: str, options: Collection[str]) -> str:
    group, _, last = name.rpartition(".")
    own = {option.rpartition(".")[2]: option for option in options if option.startswith(group)}
    near = [option for option in options if option.rpartition(".")[2] == last]
    near += [own[match] for match in difflib.get_close_matches(last, own, n=1, cutoff=0.7)]
    if near:
        return f"No option {name!r}. Did you mean {near[0]!r}?"
    if group in _CLASSES:
        return (
            f"No option {name!r}. Give --{group} NAME before its options; "
            f"--{group}.help NAME lists them."
        )
    return f"No option {name!r}. --help lists the options."


def reword(message: str, options: Collection[str]) -> str:
    """A short form of a parser's error, given the dotted names of the options that exist."""
    keys = re.findall(r"""(?:Parser key|Group) ["']([\w.]+)["']""", message)
    key = ".".join(keys)
    if found := re.search(r"Expected a dot import path string: (.*)", message):
        names = [name for name in _CLASSES.get(key, []) if name not in _BASES]
        if names:
            return str(unknown(key if key == "model" else "data source", found[1], names))
    if "Option 'class_path' is not accepted" in message:
        return f"Beside class_path, the {key}'s options go one level down, under init_args."
    if found := re.search(r"Option '([\w.-]+)' is not accepted|accept option '([\w.-]+)'", message):
        return _no_option(".".join([*keys, found[1] or found[2]]), options)
    if found := re.match(r"unrecognized arguments: (-*)([^\s=]+)", message):
        if found[1]:
            return _no_option(found[2], options)
        return (
            f"{found[2]!r} belongs to no option. A preset needs --config, and spaces need quotes."
        )
    if found := re.search(r"the following arguments are required: (.*)", message):
        missing = [f"--{'.'.join([*keys, name])}" for name in found[1].split(", ")]
        return f"Give {listing(missing)} too."
    if len(keys) == 1 and (found := re.search(r"class_path '(.*)':\s+(.*)", message)):
        return f"Cannot use {found[1]} as the {key}: {found[2]}"
    if message.startswith("Problems parsing config"):
        return f"The configuration is not valid YAML: {message.partition(': ')[2]}"
    value = re.search(r"(?:Given|Got) value: (.*)", message)
    literals = re.findall(r"Expected a typing.Literal\[(.*?)\]", message)
    kinds = [
        _KINDS[kind]
        for kind in re.findall(r"Expected a <class '(\w+)'>", message)
        if kind in _KINDS
    ]
    if key and value and (literals or kinds):
        choices = dict.fromkeys(", ".join(literals).replace("'", "").split(", "))
        wanted = f"one of {listing(choices, 20)}" if literals else " or ".join(dict.fromkeys(kinds))
        return f"{key} takes {wanted}, not {value[1][:100]!r}."
    causes = re.findall(
        r"^\s*- (?!Does not|Expected a <class 'None|Expected a path)(.*)", message, re.M
    )
    return f"Cannot use the value of {key}: {causes[-1][:300]}" if key and causes else message[:600]
