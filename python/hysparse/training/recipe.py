"""A training run's settings, and reading them from YAML. docs/training.md explains each."""

import dataclasses
import math
import re
import typing
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, TypeVar

import yaml

from hysparse.error import Error

T = TypeVar("T")
Count = Annotated[int, 1, math.inf]
Whole = Annotated[int, 0, math.inf]
Amount = Annotated[float, 0, math.inf]
Share = Annotated[float, 0, 1]


@dataclass(frozen=True)
class Data:
    files: list[str] = field(default_factory=list)
    generator: str = ""  # file.py:function
    options: dict[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if bool(self.files) == bool(self.generator):
            raise Error("data needs either files or a generator")


@dataclass(frozen=True)
class Stage:
    steps: Count
    length: Annotated[int, 2, math.inf]
    batch: Count
    accumulate: Count = 1
    data: Data | None = None
    global_rope_theta: Annotated[float, 1, math.inf] | None = None


@dataclass(frozen=True)
class Optimizer:
    lr: Amount = 3e-3
    adam_lr: Amount = 3e-3
    momentum: Share = 0.95
    weight_decay: Amount = 0.0
    clip: Amount = 1.0
    warmup: Share = 0.05
    decay: Share = 0.3
    balance_rate: Amount = 1e-3


@dataclass(frozen=True)
class Predictor:
    rank: Count = 32
    threshold: Amount = 0.5
    l1: Amount = 0.1


@dataclass(frozen=True)
class Channels:
    keep: Share = 0.5
    l1: Amount = 0.1


@dataclass(frozen=True)
class Skipping:
    predictor: Predictor | None = None
    channels: Channels | None = None
    sparse_gradients: bool = False

    def __post_init__(self) -> None:
        if self.predictor and self.channels:
            raise Error("skipping takes a predictor or channels: train one after the other")


@dataclass(frozen=True)
class Recipe:
    output: str
    stages: list[Stage]
    data: Data | None = None
    model: dict[str, Any] = field(default_factory=dict)
    start: str = ""
    tokenizer: str = ""
    teacher: str = ""
    encoding: str = ""  # of the data's files
    train_only: list[str] = field(default_factory=list)
    mtp_weight: Amount = 0.3
    optimizer: Optimizer = Optimizer()
    skipping: Skipping = Skipping()
    seed: Annotated[int, 0, 2**32] = 0
    device: Literal["auto", "cpu", "cuda"] = "auto"
    recompute: bool = False
    cuda_graph: bool = False
    compile: bool = False
    workers: Whole = 0
    log_every: Count = 10
    save_every: Count = 1000
    save_dtype: Literal["float32", "bfloat16", "float16"] = "float32"

    def __post_init__(self) -> None:
        if not self.stages or not all(stage.data or self.data for stage in self.stages):
            raise Error("a recipe needs at least one stage, and data for each")

    @property
    def steps(self) -> int:
        return sum(stage.steps for stage in self.stages)

    @property
    def tokens(self) -> int:
        return sum(stage.steps * stage.batch * stage.length for stage in self.stages)

    def stage_at(self, step: int) -> tuple[Stage, int]:
        """The stage of a step that counts from 0, and the step's place in it."""
        for stage in self.stages:
            if step < stage.steps:
                return stage, step
            step -= stage.steps
        raise Error("the recipe has no more steps")


class _Loader(yaml.SafeLoader):
    """Reads 1e-3 as a number, as YAML 1.2 does."""


_Loader.add_implicit_resolver("tag:yaml.org,2002:float", re.compile(r"[-+]?\d+\.?\d*[eE][-+]?\d+$"), "-+0123456789")


def read_recipe(path: str | Path, overrides: Iterable[str] = ()) -> Recipe:
    """Paths in the file are relative to it, apart from `output`. An override reads `stages.0.steps=100`."""
    path = Path(path)
    fields = _parse(path.read_bytes(), str(path))
    if not isinstance(fields, dict):
        raise Error(f"{path} must hold a mapping of settings")
    _anchor(fields, path.resolve().parent)
    return make_recipe(fields, overrides)


def make_recipe(fields: dict[str, Any], overrides: Iterable[str] = ()) -> Recipe:
    return make_settings(Recipe, fields, overrides)


def make_settings(kind: type[T], fields: dict[str, Any], overrides: Iterable[str]) -> T:
    """Fills a dataclass, and checks each value against its annotation."""
    for override in overrides:
        name, equals, text = override.partition("=")
        if not equals:
            raise Error(f"{override!r} is not of the form key=value")
        *parents, key = (int(part) if part.isdecimal() else part for part in name.split("."))
        try:
            place: Any = fields
            for parent in parents:
                place = place[parent] if isinstance(place, list) else place.setdefault(parent, {})  # type: ignore[index]
            place[key] = _parse(text, name)
        except (AttributeError, IndexError, TypeError):
            raise Error(f"the recipe has no {name}") from None
    return _convert(fields, kind, "")


def _parse(text: str | bytes, name: str) -> Any:
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise Error(f"{name} is not valid YAML: {' '.join(str(error).split())}") from None


def _anchor(fields: dict[str, Any], folder: Path) -> None:
    def beside(name: Any) -> Any:
        return str(folder / Path(name).expanduser()) if isinstance(name, str) else name

    for key in ("start", "tokenizer", "teacher"):
        if fields.get(key) and Path(str(beside(fields[key]))).exists():  # or else it is a Hub id
            fields[key] = beside(fields[key])
    for owner in [fields, *stages] if isinstance(stages := fields.get("stages"), list) else []:
        if isinstance(owner, dict) and isinstance(data := owner.get("data"), dict):
            if isinstance(data.get("files"), list):
                data["files"] = [beside(name) for name in data["files"]]
            if data.get("generator"):
                data["generator"] = beside(data["generator"])


_KINDS = {int: "a whole number", float: "a number", str: "text", bool: "true or false", list: "a list"}


def _convert(value: Any, kind: Any, name: str) -> Any:
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if origin in (UnionType, typing.Union):
        return None if value is None and NoneType in arguments else _convert(value, arguments[0], name)
    if origin is Annotated:
        number, (low, high) = _convert(value, arguments[0], name), arguments[1:]
        if not low <= number <= high or number == math.inf:
            raise Error(f"{name} must be {f'at least {low}' if high == math.inf else f'from {low} to {high}'}")
        return number
    if origin is Literal:
        if value not in arguments:
            raise Error(f"{name} must be one of {', '.join(arguments)}")
        return value
    plain: Any = dict if dataclasses.is_dataclass(kind) else origin or kind
    if type(value) not in ((float, int) if plain is float else (plain,)):
        raise Error(f"{name} must be {_KINDS.get(plain, 'a mapping')}")
    if plain is list:
        return [_convert(item, arguments[0], f"{name}.{index}") for index, item in enumerate(value)]
    return _fill(kind, value, name and f"{name}.") if dataclasses.is_dataclass(kind) else plain(value)


def _fill(kind: Any, values: dict[str, Any], prefix: str) -> Any:
    fields = {each.name: each for each in dataclasses.fields(kind)}
    for key in values.keys() - fields.keys():
        raise Error(f"{prefix}{key} is not a setting; there are {', '.join(fields)}")
    for key, each in fields.items():
        if key not in values and each.default is each.default_factory is dataclasses.MISSING:
            raise Error(f"the recipe lacks {prefix}{key}")
    return kind(**{key: _convert(value, fields[key].type, prefix + key) for key, value in values.items()})
