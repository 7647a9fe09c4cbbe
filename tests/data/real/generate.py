"""Records what Transformers computes, in f32, from a real model's weights.

Needs torch and transformers:  python tests/data/real/generate.py
"""

import json
from pathlib import Path

import torch
import transformers

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MESSAGES = [
    {"role": "user", "content": "Hello! Ça va?"},
    {"role": "assistant", "content": "Very well.  How can I help?"},
    {"role": "user", "content": "Explain in detail how a hash table with 1024 buckets works."},
]
HERE = Path(__file__).parent


def record():
    tokenizer = transformers.AutoTokenizer.from_pretrained(MODEL)
    model = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    chat = tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True, return_tensors="pt")
    prompt = chat["input_ids"][0].tolist()
    continuation = model.generate(**chat, do_sample=False, max_new_tokens=64)[0, len(prompt) :].tolist()
    text = (HERE.parents[2] / "docs" / "models.md").read_text()[:2000]
    ids = tokenizer(text, return_tensors="pt")["input_ids"]
    return {
        "model": MODEL,
        "transformers": transformers.__version__,
        "messages": MESSAGES,
        "prompt": prompt,
        "continuation": continuation,
        "reply": tokenizer.decode(continuation),
        "text": text,
        "perplexity": model(ids, labels=ids).loss.exp().item(),
    }


if __name__ == "__main__":
    with torch.no_grad():
        (HERE / "smollm2.json").write_text(json.dumps(record()) + "\n")
