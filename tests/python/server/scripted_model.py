"""A real checkpoint that recites scripts: each token of one is followed by the next, whatever came before.

After the prompt, every token is as likely as any other, so a logit bias chooses the script.
"""

import itertools
import json

import numpy as np
from chat_templates import MARKERS
from safetensors.numpy import save_file

from hysparse.options import BUNDLED_MODEL
from hysparse.text import harmony

SCRIPTS = {
    "hello": ["Hel", "lo, ", "wor", "ld!"],
    "euro": [b"5 \xe2", b"\x82", b"\xac each"],
    "thought": ["<think>", "\nLet me", " see.\n", "</think>", "\n\nIt is", " 42."],
    "calls": [
        "I will look.\n<tool",
        '_call>\n{"name": "weather", "argum',
        'ents": {"city": "Lomé"}}\n</tool_call>',
        "\n\n",
        "<tool_call>",
        '\n{"name": "clock"}\n',
        "</tool_call>",
    ],
    "patch": ['<tool_call>{"name": "files__patch", ', '"arguments": {"input": "+a\\n-b"}}</tool_call>'],
    "json": ['{"ok"', ": true}"],
    "spaces": [" " * 8, " " * 8],
    "stray": ["one", "<|user|>", " two"],
    "misnamed": ['<tool_call>{"name": "read file", "arguments": {}}</tool_call>'],
    "long call": [
        '<tool_call>\n{"name": "weather", "arguments": {"city": "Llan',
        *("fairpwll", "gwyngyll", '", "days": 1', "20", "}}\n</tool_call>"),
    ],
    "markdown": [
        "## Plan\n\n1. **Read** `a<b`\n   - then *think*\n2. [Go](https://example.org) [no](javascript:alert(1))\n\n",
        "| x | y |\n|---|---|\n| 1 | 2 |\n\n```html\n<script>alert(1)</script>\n```\n",
        "<img src=x onerror=alert(1)> ![pixel](https://example.org/a.png) snake_case_name",
    ],
    "harmony": [
        *("<|channel|>", "analysis<|message|>Hm.<|end|>", "<|start|>", "assistant<|channel|>commentary<|message|>"),
        *("I will look.<|end|><|start|>assistant to=functions.weather", "<|constrain|>", "json", "<|message|>"),
        *('{"city": "Oslo"}', "<|call|>", "and more"),
    ],
}

_END = 258
_WIDTH = 384
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]


def _spelling(piece):
    """As a byte-level vocabulary writes it."""
    data = piece.encode() if isinstance(piece, str) else piece
    return "".join(chr(byte if byte in _PRINTABLE else 256 + _UNPRINTABLE.index(byte)) for byte in data)


_NAMED = ["<|user|>", "<|assistant|>", "<|end|>", *MARKERS, *harmony.MARKERS]
_PIECES = [piece for script in SCRIPTS.values() for piece in script if len(piece) > 1] + ["\n</parameter>"]
IDS = {piece: 256 + index for index, piece in enumerate(dict.fromkeys(_NAMED + _PIECES))} | {b"\x82": 0x82}


def reciting(script):
    """The fields of a request that make the model recite."""
    return {"logit_bias": {IDS[SCRIPTS[script][0]]: 50}}


def write_tokenizer(folder, template, special_markers=True):
    tokenizer = json.loads((BUNDLED_MODEL / "tokenizer.json").read_text(encoding="utf-8"))
    model = tokenizer["added_tokens"][0]
    named = _NAMED if special_markers else _NAMED[:3]
    tokenizer["added_tokens"] = [{**model, "id": IDS[content], "content": content} for content in dict.fromkeys(named)]
    tokenizer["model"]["vocab"] |= {_spelling(piece): token for piece, token in IDS.items()}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer), encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps({"eos_token": "<|end|>"}), encoding="utf-8")
    (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
    return folder


def write_model(folder, template):
    """A Llama whose one layer adds nothing, so that its head is a table of what follows what."""
    follows = np.zeros((_WIDTH, _WIDTH), np.float32)
    for script in SCRIPTS.values():
        for token, following in itertools.pairwise([*(IDS[piece] for piece in script), _END]):
            if not follows[:, token].any():
                follows[following, token] = 200 / np.sqrt(_WIDTH)
    ones, inward = np.ones(_WIDTH, np.float32), np.zeros((64, _WIDTH), np.float32)
    layer = {
        "input_layernorm": ones,
        "post_attention_layernorm": ones,
        **dict.fromkeys(["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"], inward),
        **dict.fromkeys(["mlp.gate_proj", "mlp.up_proj"], inward),
        **dict.fromkeys(["self_attn.o_proj", "mlp.down_proj"], inward.T),
    }
    tensors = {"model.embed_tokens": np.eye(_WIDTH, dtype=np.float32), "model.norm": ones, "lm_head": follows}
    tensors |= {f"model.layers.0.{name}": tensor for name, tensor in layer.items()}
    save_file({f"{name}.weight": tensor.copy() for name, tensor in tensors.items()}, folder / "model.safetensors")
    config = {
        "model_type": "llama",
        "vocab_size": _WIDTH,
        "hidden_size": _WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
        "num_key_value_heads": 1,
        "head_dim": 64,
        "max_position_embeddings": 4096,
        "eos_token_id": _END,
    }
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    return write_tokenizer(folder, template)
