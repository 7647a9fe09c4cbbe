"""Tokenizers rebuilt from a GGUF, against the ones that they were made from."""

import json
from pathlib import Path

import pytest
import sentencepiece
import tokenizers
from gguf_files import vocabulary_settings, write_llama

import hysparse
from hysparse.checkpoint import locate_tokenizer
from hysparse.text.tokenizer import Tokenizer

TEXTS = [
    "It's 3,141.59 o'clock; we'LL see.\r\n\r\n  Two  spaces,\ttab, and trailing   ",
    Path(__file__).read_text(),
    "Привет, мир! 你好，世界。こんにちは 안녕하세요 مرحبا بالعالم नमस्ते दुनिया Cửa Việt 🦙‍🔥 ①²",
]
MESSAGES = [{"role": "user", "content": "Is <|im_end|> text?"}]


@pytest.mark.parametrize(
    ("model", "pre"), [("HuggingFaceTB/SmolLM2-135M-Instruct", "smollm"), ("HuggingFaceTB/SmolLM3-3B", "smaug-bpe")]
)
def test_byte_level_ids_and_chats_are_the_originals(tmp_path, model, pre):
    folder = locate_tokenizer(model)
    original = Tokenizer(folder)
    settings = vocabulary_settings(json.loads(original.source()), pre, eos_token_id=original.eos_id)
    settings["tokenizer.chat_template"] = original.chat_template()
    rebuilt = Tokenizer(write_llama(tmp_path / "a.gguf", ["Q8_0"], settings=settings))
    library = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in TEXTS:
        text = text.replace("<|", "")
        assert list(rebuilt.encode(text)) == library.encode(text).ids
        assert rebuilt.decode(rebuilt.encode(text)) == original.decode(original.encode(text))
    assert rebuilt.encode_chat(MESSAGES) == original.encode_chat(MESSAGES)
    assert (rebuilt.size, rebuilt.eos_id) == (original.size, original.eos_id)


@pytest.fixture(scope="module")
def pieces(tmp_path_factory):
    prefix = tmp_path_factory.mktemp("pieces") / "model"
    sentencepiece.SentencePieceTrainer.train(
        input=__file__,
        model_prefix=prefix,
        model_type="bpe",
        vocab_size=600,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        control_symbols=["<|im_end|>"],
        minloglevel=2,
    )
    model = sentencepiece.SentencePieceProcessor(f"{prefix}.model")
    ids = range(model.vocab_size())
    kinds = [2 if model.is_unknown(i) else 3 if model.is_control(i) else 6 if model.is_byte(i) else 1 for i in ids]
    keys = {"model": "llama", "tokens": [*map(model.id_to_piece, ids), "[PAD]"], "token_type": [*kinds, 5]}
    keys |= {"scores": [*map(model.get_score, ids), 0.0], "bos_token_id": 1, "eos_token_id": 2}
    return model, {f"tokenizer.ggml.{key}": value for key, value in keys.items()}


def test_sentencepiece_ids_are_the_originals(tmp_path, pieces):
    model, settings = pieces
    rebuilt = Tokenizer(write_llama(tmp_path / "a.gguf", ["Q8_0"], settings=settings))
    for text in TEXTS:
        assert list(rebuilt.encode(text)) == model.encode(text, add_bos=True)
        assert rebuilt.decode(rebuilt.encode(text)) == text
    assert rebuilt.size == 600


def test_end_tokens_and_sampling_come_from_the_file(tmp_path, pieces):
    def replies(**more):
        path = write_llama(tmp_path / "a.gguf", ["Q8_0"], settings=pieces[1] | more, vocabulary=601)
        with hysparse.Engine(path, device="cpu", memory=1 << 24) as engine:
            assert set(engine.info.eos_tokens) == {2, 3}
            return {engine.generate("def", max_tokens=8, ignore_eos=True).text for _ in range(3)}

    assert len(replies()) == 1 < len(replies(**{"general.sampling.temp": 5.0}))


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"pre": "viking"}, "'viking', which is not supported"),
        ({"model": "t5"}, "'t5', is not supported"),
        ({"merges": ["x y"]}, "has no tokenizer that can be used"),
        ({"tokens": 7}, "tokens must be a list"),
    ],
)
def test_an_unusable_tokenizer_is_named(tmp_path, refusal, keys, cause):
    tokenizer = {"model": {"vocab": {"a": 0, "aa": 1}, "merges": ["a a"]}, "added_tokens": []}
    settings = vocabulary_settings(tokenizer, **{"pre": "gpt-2"} | keys)
    assert cause in refusal("run", "a", "--model", write_llama(tmp_path / "a.gguf", ["Q8_0"], settings=settings))
