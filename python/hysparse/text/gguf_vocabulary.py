"""The tokenizer that a GGUF describes, rebuilt for the `tokenizers` library."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum
from typing import Any

import tokenizers
from tokenizers import AddedToken, Regex, decoders, normalizers, pre_tokenizers, processors

from hysparse.error import Error


class _Kind(IntEnum):
    NORMAL = 1
    UNKNOWN = 2
    CONTROL = 3
    USER_DEFINED = 4
    UNUSED = 5


@dataclass(frozen=True)
class _Splitting:
    """What a file's `tokenizer.ggml.pre` stands for."""

    pattern: str | None = None  # None is GPT-2's
    digits_first: bool = False
    whole_words: bool = False  # a word that is a token is not merged from its bytes
    composes: bool = False  # NFC
    bos: bool = False


_CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_LEAD = r"[^\r\n\p{L}\p{N}]?"
_SPACES = r"\s*[\r\n]+|\s+(?!\S)|\s+"
_UPPER, _LOWER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"


def _words(digits: str, letters: str = r"\p{L}") -> str:
    return rf"{_CONTRACTIONS}|{_LEAD}[{letters}]+|{digits}| ?[^\s{letters}\p{{N}}]+[\r\n]*|{_SPACES}"


def _cased_words(digits: str, ending: str = "") -> str:
    words = f"{_LEAD}{_UPPER}*{_LOWER}+{ending}|{_LEAD}{_UPPER}+{_LOWER}*{ending}"
    return rf"{words}|{digits}| ?[^\s\p{{L}}\p{{N}}]+[\r\n/]*|{_SPACES}"


_ONE, _THREE = r"\p{N}", r"\p{N}{1,3}"
_SPLITTINGS = {
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _Splitting(_words(_THREE), whole_words=True, bos=True)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _Splitting(_words(_ONE), composes=True)),
    **dict.fromkeys(["tekken", "pixtral"], _Splitting(_cased_words(_ONE), whole_words=True, bos=True)),
    **dict.fromkeys(["smollm", "starcoder"], _Splitting(digits_first=True)),
    "smaug-bpe": _Splitting(_words(_THREE), whole_words=True),
    "qwen35": _Splitting(_words(_ONE, r"\p{L}\p{M}"), composes=True),
    "gpt-4o": _Splitting(_cased_words(_THREE, f"{_CONTRACTIONS}?"), whole_words=True),
    "gpt-2": _Splitting(),
}


def has_vocabulary(settings: Mapping[str, Any]) -> bool:
    return settings.get("tokenizer.ggml.model", "none") not in ("none", "no_vocab")


def build_tokenizer(path: str, settings: Mapping[str, Any]) -> tuple[tokenizers.Tokenizer, dict[str, Any]]:
    """Also gives what tokenizer_config.json would hold."""
    keys = {key.removeprefix("tokenizer.ggml."): value for key, value in settings.items()}
    try:
        return _build(keys), _config(keys)
    except Exception as error:  # the library raises nothing narrower, and a damaged file may hold any type
        cause = f"tokenizer.ggml.{error.args[0]} is missing" if isinstance(error, KeyError) else error
        raise Error(f"{path} has no tokenizer that can be used: {cause}", "checkpoint") from None


def _build(keys: Mapping[str, Any]) -> tokenizers.Tokenizer:
    tokens = keys["tokens"]
    kinds = keys.get("token_type") or [_Kind.NORMAL] * len(tokens)
    size = len(tokens)
    while kinds[size - 1] == _Kind.UNUSED:  # padding, which must never be sampled
        size -= 1
    added = [i for i in range(size) if kinds[i] in (_Kind.UNKNOWN, _Kind.CONTROL, _Kind.USER_DEFINED)]
    if keys["model"] == "gpt2":
        tokenizer, bos = _byte_level(keys, {token: i for i, token in enumerate(tokens[:size])})
    elif keys["model"] in ("llama", "gemma4"):
        tokenizer, bos = _sentencepiece(keys, {token: i for i, token in enumerate(tokens[:size])}), True
    else:
        raise ValueError(f"its kind, {keys['model']!r:.40}, is not supported (supported: gpt2, llama, gemma4)")
    tokenizer.add_tokens(
        [AddedToken(tokens[i], special=kinds[i] != _Kind.USER_DEFINED, normalized=False) for i in added if tokens[i]]
    )
    if keys.get("add_bos_token", bos):
        opening = [("bos", keys.get("bos_token_id", 1))]
        tokenizer.post_processor = processors.TemplateProcessing(single="bos $A", special_tokens=opening)
    return tokenizer


def _listed_merges(keys: Mapping[str, Any]) -> list[tuple[str, str]]:
    return [(merge[: (space := merge.index(" ", 1))], merge[space + 1 :]) for merge in keys["merges"]]


def _byte_level(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> tuple[tokenizers.Tokenizer, bool]:
    name = keys.get("pre")
    if (splitting := _SPLITTINGS.get(str(name))) is None:
        raise ValueError(
            f"it splits text as {name!r:.40}, which is not supported (supported: {', '.join(_SPLITTINGS)}). "
            "A file from before May 2024 must be converted again"
        )
    model = tokenizers.models.BPE(vocabulary, _listed_merges(keys), ignore_merges=splitting.whole_words)
    tokenizer = tokenizers.Tokenizer(model)
    if keys.get("normalizer.nfc", splitting.composes):
        tokenizer.normalizer = normalizers.NFC()
    steps: list[Any] = [pre_tokenizers.Digits(individual_digits=True)] if splitting.digits_first else []
    if splitting.pattern:
        steps.append(pre_tokenizers.Split(Regex(splitting.pattern), "isolated"))
    steps.append(pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=not splitting.pattern))
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence(steps)
    tokenizer.decoder = decoders.ByteLevel()
    return tokenizer, splitting.bos


def _merges_by_score(vocabulary: dict[str, int], scores: list[float]) -> list[tuple[str, str]]:
    """SentencePiece joins whichever two neighbours make the piece with the highest score."""
    longest = 256  # no piece is longer, and trying every cut of a damaged one would take its length squared
    pieces = sorted((piece for piece in vocabulary if len(piece) <= longest), key=lambda p: -scores[vocabulary[p]])
    cuts = ((piece[:cut], piece[cut:]) for piece in pieces for cut in range(1, len(piece)))
    return [(left, right) for left, right in cuts if left in vocabulary and right in vocabulary]


def _sentencepiece(keys: Mapping[str, Any], vocabulary: dict[str, int]) -> tokenizers.Tokenizer:
    listed = keys["model"] == "gemma4"
    merges = _listed_merges(keys) if listed else _merges_by_score(vocabulary, keys["scores"])
    unknown = keys["tokens"][keys.get("unknown_token_id", 0)]
    model = tokenizers.models.BPE(vocabulary, merges, unk_token=unknown, fuse_unk=True, byte_fallback=True)
    tokenizer = tokenizers.Tokenizer(model)
    steps: list[Any] = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if keys.get("add_space_prefix", not listed):
        tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
        steps.append(decoders.Strip(" ", left=1))
    else:
        tokenizer.normalizer = normalizers.Replace(" ", "▁")
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def _config(keys: Mapping[str, Any]) -> dict[str, Any]:
    ids = {
        ours: keys.get(f"{theirs}_token_id") for ours, theirs in (("bos", "bos"), ("eos", "eos"), ("pad", "padding"))
    }
    named = {f"{name}_token": keys["tokens"][i] for name, i in ids.items() if i in range(len(keys["tokens"]))}
    sources = {"default": keys.get("tokenizer.chat_template"), "tool_use": keys.get("tokenizer.chat_template.tool_use")}
    templates = [{"name": name, "template": source} for name, source in sources.items() if isinstance(source, str)]
    return named | {"chat_template": templates}
