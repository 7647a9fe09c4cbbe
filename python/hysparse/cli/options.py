"""Command-line options made from the fields of the library's settings."""

import dataclasses
import functools
import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any

import typer

from hysparse.options import EngineOptions, Sampling

_PANELS = {EngineOptions: "Engine", Sampling: "Sampling"}

Encoding = Annotated[
    str | None,
    typer.Option(metavar="NAME", help="Of input files, such as cp1252; by default UTF-8. `replace` accepts bad bytes."),
]
Think = Annotated[
    bool | None,
    typer.Option("--think/--no-think", help="Reason before answering. The default model does only if asked."),
]


def parse_size(text: str | int) -> int:
    """Bytes: 80GB is decimal, 80GiB binary."""
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", str(text).strip().lower())
    if not match:
        raise typer.BadParameter(f"{text!r} is not a size, such as 500MB or 8GiB")
    unit: int = (1024 if match[3] else 1000) ** " kmgt".index(match[2] or " ")
    return round(float(match[1]) * unit)


def parse_tokens(text: str | int) -> int:
    """A length in tokens: 128k is 128 * 1024, 1M is 1024 * 1024."""
    match = re.fullmatch(r"(\d{1,10})([km]?)", str(text).strip().lower())
    if not match or not int(match[1]):
        raise typer.BadParameter(f"{text!r} is not a length, such as 4096, 128k or 1M")
    return int(match[1]) << {"": 0, "k": 10, "m": 20}[match[2]]


_PARSERS = {"SIZE": parse_size, "TOKENS": parse_tokens}


def only(*names: str) -> frozenset[str]:
    """`Annotated[EngineOptions, only("dtype")]` offers just those fields, and the model's revision."""
    return frozenset([*names, "revision"])


def with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Replace each `EngineOptions` or `Sampling` parameter of a command by one option for each of its fields."""
    parameters: list[inspect.Parameter] = []
    groups: dict[str, tuple[type, list[str]]] = {}
    for parameter in inspect.signature(command, eval_str=True).parameters.values():
        settings = getattr(parameter.annotation, "__origin__", parameter.annotation)
        if settings not in _PANELS:
            parameters.append(parameter.replace(kind=parameter.KEYWORD_ONLY))
            continue
        (names,) = getattr(parameter.annotation, "__metadata__", [None])
        offered = [each for each in dataclasses.fields(settings) if each.metadata and (not names or each.name in names)]
        parameters += [_option(each, _PANELS[settings]) for each in offered]
        groups[parameter.name] = (settings, [each.name for each in offered])

    @functools.wraps(command)
    def wrapper(**values: Any) -> None:
        for name, (settings, members) in groups.items():
            values[name] = settings(**{member: values.pop(member) for member in members})
        command(**values)

    wrapper.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    wrapper.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return wrapper


def _option(field: "dataclasses.Field[Any]", panel: str) -> inspect.Parameter:
    metavar = field.metadata["metavar"]
    option = typer.Option(
        "--" + field.name.replace("_", "-"),
        *(["-m"] if field.name == "model" else []),
        help=field.metadata["help"],
        metavar=metavar,
        parser=_PARSERS.get(metavar),
        rich_help_panel=panel,
    )
    annotation = Annotated[field.type, option]  # type: ignore[name-defined]
    return inspect.Parameter(field.name, inspect.Parameter.KEYWORD_ONLY, default=field.default, annotation=annotation)
