"""Settings of an engine and of sampling. The commands make their options from these fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any, Literal, TypeVar

from hysparse import _native
from hysparse.error import Error

DEFAULT_MODEL = "HuggingFaceTB/SmolLM3-3B"
BUNDLED_NAME = "needle-4m"
BUNDLED_MODEL = Path(__file__).parent / "models" / BUNDLED_NAME
BUNDLED_STUDENT = BUNDLED_MODEL.with_name("smollm3-3b-student")
BUNDLED_POLICIES = Path(__file__).parent / "policies"
STUDENT_FILE = "student.json"
_WRITTEN_PATHS = "cache_dir", "trace"
_PATHS = "lora", "student", "policy", *_WRITTEN_PATHS

WeightFormat = Literal["none", "fp8", "int8", "int4"]
T = TypeVar("T")


def setting(default: T, description: str, metavar: str | None = None) -> T:
    return field(default=default, metadata={"help": description, "metavar": metavar})


def local_model(name: str | Path) -> Path:
    """A folder of the user's own comes before the bundled model of that name."""
    path, bundled = Path(name).expanduser(), {each.name: each for each in (BUNDLED_MODEL, BUNDLED_STUDENT)}
    return path if path.exists() else bundled.get(str(name), path)


def locate_policy(policy: str | Path) -> Path:
    """A policy's file. A bundled one's name stands for it, unless there is a file of that name."""
    bundled = {each.stem: each for each in BUNDLED_POLICIES.glob("*.yaml")}
    return Path(policy) if Path(policy).is_file() else bundled.get(str(policy).lower(), Path(policy))


def assign(target: object, **values: Any) -> None:
    """Set the fields of a C++ struct, by name for enumerations. None keeps the struct's default."""
    for name, value in values.items():
        if value is None:
            continue
        members = getattr(type(getattr(target, name)), "__members__", None)
        try:
            setattr(target, name, members[value] if members else value)
        except (KeyError, TypeError):
            choices = f"; it is one of {', '.join(members)}" if members else ""
            raise Error(f"{name} cannot be {value!r:.60}{choices}") from None


@dataclass(frozen=True, kw_only=True)
class EngineOptions:
    model: str | None = setting(
        None,
        f"A folder, a GGUF, a Hub id, ID:Q4_K_M for a GGUF on the Hub, or a student such as {BUNDLED_STUDENT.name}. "
        f"By default, {DEFAULT_MODEL} for run, serve and eval, and elsewhere {BUNDLED_NAME}, a bundled demonstration.",
        "PATH_OR_HUB_ID",
    )
    revision: str | None = setting(None, "Of a Hub id: a branch, a tag or a commit.", "NAME")
    lora: Path | None = setting(None, "Apply this PEFT adapter.", "DIR")
    student: Path | None = setting(None, "Run this student on the model, which is a copy of its teacher.", "DIR")
    device: Literal["auto", "cpu", "cuda", "reference"] = setting("auto", "Where the model runs.")
    dtype: Literal["auto", "f32", "bf16"] = setting("auto", "Activations and cache; auto is bf16 on CUDA, else f32.")
    kv_dtype: Literal["auto", "fp8"] = setting("auto", "The cache; auto follows --dtype.")
    prefill: Literal["demand", "exit", "all"] = setting("demand", "Rows that prefill computes; same answer for each.")
    reuse: Literal["off", "prefix", "full", "splice"] = setting(
        "full", "What a prompt may take from earlier ones; splice keeps what survives an edit, approximately."
    )
    splice_seam: int | None = setting(None, "Tokens that splicing computes again after each edit; by default 16.")
    splice_tail: int | None = setting(None, "The same at the prompt's end; by default 64.")
    repair: Literal["on", "off"] = setting("on", "When idle, read spliced contexts again exactly.")
    speculation: Literal["on", "off", "always"] = setting(
        "on", "Guess tokens ahead, if that pays; same answer for each."
    )
    quantize: WeightFormat = setting("none", "Quantise the weights on loading.")
    quantize_experts: WeightFormat | None = setting(None, "Another format for routed experts.")
    group_size: int | None = setting(None, "Makes int4 plain: four bits, and a scale for this many columns.")
    quantize_activations: bool = setting(False, "Give quantised products 8-bit inputs.")
    policy: Path | None = setting(
        None, "Skip work as this policy says, at some cost in quality: a file, or the bundled smollm3-3b.", "FILE"
    )
    trace: Path | None = setting(None, "Append what each layer skips to this JSONL file.", "FILE")
    rope_scaling: str | None = setting(None, "Replaces the checkpoint's RoPE scaling.", "JSON")
    max_context: int | None = setting(None, "The longest context; by default the model's own.", "TOKENS")
    memory: int | None = setting(None, "Memory for caches, such as 8GB; by default what is free.", "SIZE")
    cache_dir: Path | None = setting(None, "A folder where contexts survive restarts.", "DIR")
    cache_dir_size: int | None = setting(None, "The most that --cache-dir holds; by default 16GiB.", "SIZE")
    threads: int | None = setting(None, "CPU threads; by default one for each core.")
    chunk_size: int | None = setting(None, "The most rows in one step.")
    max_batch: int = setting(64, "Requests that run at once.")
    max_queue: int = setting(1024, "Requests that may wait.")
    random_weights: bool = setting(False, "Make the weights up, to time a shape with no checkpoint.")
    portable_kernels: bool = setting(False, "Avoid the kernels that only the newest hardware runs.")
    accept_pages: bool = False  # from prefill workers

    @property
    def model_name(self) -> str:
        return self.model or DEFAULT_MODEL

    @property
    def names_student(self) -> bool:
        return (local_model(self.model_name) / STUDENT_FILE).is_file()

    @property
    def student_folder(self) -> Path | None:
        name = self.model_name if self.names_student else self.student
        return local_model(name) if name else None

    def or_bundled(self) -> "EngineOptions":
        """For the commands that download nothing unless they are given a model."""
        return replace(self, model=self.model or BUNDLED_NAME)

    def with_whole_paths(self) -> "EngineOptions":
        """For a process in another folder. An input that is not here is a Hub id or a bundled name."""
        paths: dict[str, Any] = {}
        for name in "model", *_PATHS:
            given = getattr(self, name)
            if given and ((path := Path(given).expanduser()).exists() or name in _WRITTEN_PATHS):
                paths[name] = type(given)(path.absolute())
        return replace(self, **paths)

    def to_native(self, model: Path, token_count: int = 0) -> _native.EngineOptions:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        del values["revision"]
        options = _native.EngineOptions()
        assign(
            options.quantize,
            dense=values.pop("quantize"),
            experts=values.pop("quantize_experts") or self.quantize,
            group_size=values.pop("group_size"),
        )
        values["memory_bytes"] = values.pop("memory")
        values["cache_dir_bytes"] = values.pop("cache_dir_size")
        values["policy"] = self.policy and locate_policy(self.policy)
        values["student"] = self.student_folder
        values |= {name: values[name] and str(values[name]) for name in _PATHS}
        assign(options, **values | {"model": str(model), "token_count": token_count})
        return options


@dataclass(frozen=True, kw_only=True)
class Sampling:
    """How tokens are chosen. None follows the model's generation_config.json; without one, choice is greedy."""

    temperature: float | None = setting(None, "0 is greedy.")
    top_k: int | None = setting(None, "Sample from this many tokens; 0 or -1 for all.")
    top_p: float | None = setting(None, "Sample from the likeliest tokens that add up to this.")
    min_p: float | None = setting(None, "Drop tokens below this share of the best one's probability.")
    repetition_penalty: float | None = setting(None, "Divides the logits of tokens already seen.")
    presence_penalty: float | None = setting(None, "Subtracted from tokens already written.")
    frequency_penalty: float | None = setting(None, "Subtracted for each time that a token was written.")
    seed: int | None = setting(None, "Makes sampling repeatable; -1 for a fresh one.")
    logit_bias: Mapping[int, float] | None = None

    @classmethod
    def from_generation_config(cls, config: Mapping[str, Any]) -> "Sampling":
        return cls(
            temperature=config.get("temperature", 1.0) if config.get("do_sample") else None,
            **{name: config.get(name) for name in ("top_k", "top_p", "min_p", "repetition_penalty")},
        )

    def apply_to(self, sampling: _native.Sampling) -> None:
        values = {each.name: getattr(self, each.name) for each in fields(self)}
        seed = None if self.seed in (None, -1) else self.seed and self.seed % 2**64
        assign(sampling, **values | {"seed": seed, "top_k": 0 if self.top_k == -1 else self.top_k})
