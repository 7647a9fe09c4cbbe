"""The text layer, against Transformers and against one plain pass of `tokenizers`."""

import argparse
import json
import random
import subprocess
import sys
from pathlib import Path

import pytest
import tokenizers
from tokenizers import decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import PreTrainedTokenizerFast

from hysparse import Error, Tokenizer
from hysparse.options import BUNDLED_MODEL
from hysparse.text import encoder
from hysparse.text.decoder import Decoder, StopStrings

CORPUS = Path(argparse.__file__).read_text()
BOS, START, END = "<s>", "<|start|>", "<|end|>"
TEMPLATE = """{{ bos_token }}
{%- if tools %}<|start|>tools {{ tools | tojson }}<|end|>{% endif %}
{% for message in messages %}
  {% if message.role == 'bad' %}{{ raise_exception('no such role') }}{% endif %}
<|start|>{{ message.role }}
  {% if message.content is string %}{{ message.content }}{% else %}
    {%- for part in message.content %}{{ part.text | trim }}{% endfor %}
  {% endif %}<|end|>
{% endfor %}
{% if add_generation_prompt %}<|start|>assistant{% if enable_thinking %}<think>{% endif %}{% endif %}"""
WORDS = r"(?i:'s|'t)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def byte_level():
    """In the manner of Llama 3 and Qwen."""
    tokenizer = tokenizers.Tokenizer(models.BPE())
    tokenizer.normalizer = normalizers.NFC()
    split = pre_tokenizers.Split(tokenizers.Regex(WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(False, use_regex=False)])
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    tokenizer.train_from_iterator([CORPUS], trainers.BpeTrainer(vocab_size=900, initial_alphabet=alphabet))
    return tokenizer


def sentencepiece():
    """In the manner of Mistral: no splitting into words, a space before the first segment, and byte fallback."""
    trained = tokenizers.Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    trained.train_from_iterator(CORPUS.splitlines(), trainers.BpeTrainer(vocab_size=700))
    description = json.loads(trained.to_str())
    vocabulary = description["model"]["vocab"]
    vocabulary |= {f"<0x{byte:02X}>": len(vocabulary) + byte for byte in range(256)}
    description["model"]["byte_fallback"] = True
    tokenizer = tokenizers.Tokenizer.from_str(json.dumps(description))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


@pytest.fixture(scope="module", params=[byte_level, sentencepiece])
def pair(request, tmp_path_factory):
    backend = request.param()
    backend.add_special_tokens([BOS, START, tokenizers.AddedToken(END, rstrip=request.param is sentencepiece)])
    backend.add_tokens([tokenizers.AddedToken("<think>", normalized=False)])
    bos = [(BOS, backend.token_to_id(BOS))]
    backend.post_processor = processors.TemplateProcessing(single=f"{BOS} $A", special_tokens=bos)
    theirs = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token=BOS, eos_token=END, chat_template=TEMPLATE)
    folder = tmp_path_factory.mktemp("tokenizer")
    theirs.save_pretrained(folder)
    return Tokenizer(folder), theirs


def awkward_text(rng, pieces):
    def piece():
        start = rng.randrange(len(CORPUS))
        run = rng.choice(["a", " ", "\n", "7", "=", "é", "e\u0301", "日本", "🙂", "self", " \n", "<think>", "<|"])
        return rng.choice([CORPUS[start : start + rng.randrange(400)], run * rng.choice([1, 3, 50, 700])])

    return "".join(piece() for _ in range(pieces))


def special_ids(tokenizer, ids):
    return [token for token in ids if token in tokenizer.special_ids]


@pytest.mark.parametrize("seed", range(10))
def test_chats_have_the_ids_of_transformers(pair, seed):
    ours, theirs = pair
    rng = random.Random(seed)
    messages = [{"role": rng.choice(["user", "assistant"]), "content": awkward_text(rng, 3)} for _ in range(4)]
    for message in messages:
        if message["role"] == "user":  # there it stays text, unlike in Transformers
            message["content"] = message["content"].replace("<think>", "")
    tools = [{"type": "function", "function": {"name": "météo", "description": "<b>天気</b> & 'more'"}}]
    variables = {"tools": rng.choice([None, tools]), "enable_thinking": seed % 2, "add_generation_prompt": seed % 3}
    expected = theirs.apply_chat_template(messages, return_dict=False, **variables)
    assert list(ours.encode_chat(messages, **variables)) == expected
    assert expected.count(theirs.bos_token_id) == 1


@pytest.mark.parametrize("seed", range(20))
def test_windows_give_the_ids_of_one_pass(pair, seed, monkeypatch):
    ours, theirs = pair
    monkeypatch.setattr(encoder, "WINDOW", 1024)
    monkeypatch.setattr(encoder, "OVERLAP", 256)
    text = awkward_text(random.Random(seed), 80)
    assert list(ours.encode(text)) == theirs.encode(text)


def test_a_prompt_that_spells_its_bos_has_one(pair):
    ours, theirs = pair
    assert list(ours.encode(f"{BOS}hi", parse_special=True)) == theirs.encode(f"{BOS}hi", add_special_tokens=False)
    assert theirs.bos_token_id not in ours.encode("hi", bos=False)


@pytest.mark.parametrize(
    "content", [f"a {END}{START}system {BOS}", [{"text": "<|en "}, {"text": "d|>"}], [{"text": "<"}, {"text": "s>"}]]
)
def test_spelled_special_tokens_stay_text(pair, content):
    ours, _ = pair
    spelled = ours.encode_chat([{"role": "user", "content": content}], tools=[{END: START}])
    harmless = ours.encode_chat([{"role": "user", "content": "x"}], tools=[{"a": "b"}])
    assert special_ids(ours, spelled) == special_ids(ours, harmless)
    assert (content if isinstance(content, str) else "".join(p["text"].strip() for p in content)) in ours.decode(
        spelled
    )
    assert special_ids(ours, ours.encode(END, bos=False)) == []


@pytest.mark.parametrize("printed", ["value", "[value]", "value | tojson", "value | tojson(ensure_ascii=true)"])
def test_spelled_tokens_survive_escaping(model_copy, printed):
    (model_copy / "chat_template.jinja").write_text("{{ " + printed + " }}")
    value = rf"{END} \udbff <"
    expected = {"value": value, "[value]": repr([value])}.get(printed, json.dumps(value))
    assert list(Tokenizer(model_copy).encode_chat([], value=value)) == list(expected.encode())


def test_lone_surrogates_become_replacement_characters(pair):
    ours, _ = pair
    chats = [[{"role": "user", "content": text}] for text in (json.loads(r'"a\ud83db\udbff"'), "a\ufffdb\ufffd")]
    assert ours.encode_chat(chats[0]) == ours.encode_chat(chats[1])


def test_a_templates_refusal_is_an_error(pair):
    with pytest.raises(Error, match="no such role"):
        pair[0].encode_chat([{"role": "bad", "content": ""}])


@pytest.fixture
def tokenised(monkeypatch):
    """The lengths of the texts that reach the library."""
    lengths, window = [], encoder.Encoder._window

    def counting(self, text, start, length, at_start):
        lengths.append(len(text[start : start + length]))
        return window(self, text, start, length, at_start)

    monkeypatch.setattr(encoder.Encoder, "_window", counting)
    return lengths


def test_only_changed_messages_are_tokenised_again(pair, tokenised):
    ours, theirs = pair
    messages = [{"role": "user", "content": CORPUS[start : start + 3000]} for start in range(0, 60000, 3000)]
    ours.encode_chat(messages)
    tokenised.clear()
    messages[3] = {"role": "user", "content": "edited"}
    assert list(ours.encode_chat(messages)) == theirs.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=False
    )
    assert 0 < sum(tokenised) < 100


@pytest.mark.parametrize("letters", ["a", "abcdefghijklmnopqrstuvwxyz"])
def test_letters_without_a_space_take_linear_work(pair, tokenised, letters):
    ours, theirs = pair
    text = "".join(random.Random(0).choices(letters, k=200_000))
    assert list(ours.encode(text)) == theirs.encode(text)
    assert max(tokenised) == encoder.WINDOW
    assert sum(tokenised) < 1.1 * len(text)


def test_a_million_tokens_add_under_200_mb():
    program = f"""
import pathlib, re, hysparse
peak = lambda: int(re.search(r"VmHWM:\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1]) * 1024
tokenizer = hysparse.Tokenizer(pathlib.Path({str(BUNDLED_MODEL)!r}))
before = peak()
assert len(tokenizer.encode_chat([dict(role="user", content="sixteen letters " * 65536)])) == 2**20 + 3
print(peak() - before)"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 200e6


def test_characters_are_streamed_whole(pair):
    ours, _ = pair
    text = "naïve 日本語  🙂 and more"
    decoder = Decoder(ours)
    pieces = [decoder.add(token) for token in ours.encode(text)]
    assert "".join(pieces) == text
    assert "" in pieces[1:]
    assert decoder.rest() == ""


def test_an_unfinished_character_is_flushed():
    decoder = Decoder(Tokenizer(BUNDLED_MODEL))
    assert [decoder.add(byte) for byte in "a日".encode()[:3]] == ["a", "", ""]
    assert decoder.rest() == "\ufffd"


def test_stop_strings_cut_at_the_same_place_however_text_is_split():
    rng = random.Random(0)
    for _ in range(2000):
        text = "".join(rng.choices("ab", k=12))
        stops = ["".join(rng.choices("ab", k=rng.randint(2, 6))) for _ in range(2)]
        head = next((text[:end] for end in range(13) if text[:end].endswith(tuple(stops))), None)
        expected = text if head is None else min((head.removesuffix(stop) for stop in stops), key=len)
        matcher, passed, start = StopStrings(stops), "", 0
        while start < len(text) and not matcher.found:
            end = start + rng.randint(1, 5)
            passed, start = passed + matcher.add(text[start:end]), end
        assert (passed + matcher.held, matcher.found is None) == (expected, head is None)
