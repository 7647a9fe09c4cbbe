"""Real text from the Python installation at hand, so that the recipe downloads nothing."""

import functools
import random
import re
import sysconfig
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

BYTES_PER_KIND = 4 << 20
BYTES_PER_FILE = 32 << 10
LIKE_A_FACT = re.compile(r"(?i)\b(code|password|port|key|token|id|owner|version) (for|is|of)\b|\bfor \S+ is\b")


@dataclass(frozen=True)
class Corpus:
    text: str
    fact_like_places: list[int]
    words: list[str]


@functools.cache
def corpus() -> Corpus:
    """Leaves out the standard library's top-level modules, in which recall is measured."""
    library, packages = Path(sysconfig.get_path("stdlib")), Path(sysconfig.get_path("purelib"))
    kinds = [(library, "*/*.py"), (packages, "*/*.py"), (packages, "*.dist-info/METADATA")]
    text = "".join(_read(sorted(folder.glob(pattern))) for folder, pattern in kinds)
    words = Counter(re.findall(r"\b[a-z]{2,12}\b", text[-BYTES_PER_KIND:]))
    places = [match.start() for match in LIKE_A_FACT.finditer(text)]
    return Corpus(text, places, [word for word, _ in words.most_common(8000)[60:]])


def _read(paths: list[Path]) -> str:
    random.Random(0).shuffle(paths)
    texts, size = [], 0
    for path in paths:
        texts.append(path.read_text("utf-8", errors="ignore")[:BYTES_PER_FILE])
        size += len(texts[-1])
        if size > BYTES_PER_KIND:
            break
    return "".join(texts)
