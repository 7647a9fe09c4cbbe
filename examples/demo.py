"""Hide a few facts in a long real text, and ask for one with the `hysparse` command."""

import random
import shlex
import subprocess
import sys
import tempfile
from pathlib import Path

from hysparse.bench.haystack import Fact, hide

LENGTH = 128 * 1024
FACTS = [Fact("port", "billing", "48213"), Fact("port", "search", "9207"), Fact("owner", "billing", "platform")]

text = hide(FACTS, LENGTH, random.Random(0))
print(f"Hidden in {LENGTH:,} characters of Python's standard library:")
for fact in FACTS:
    print(f"  {text.index(fact.sentence) / LENGTH:4.0%} of the way in: {fact.sentence}")

with tempfile.TemporaryDirectory() as folder:
    Path(folder, "source.txt").write_text(text)
    arguments = ["run", "--model", "needle-4m", "--file", "source.txt", FACTS[0].question]
    print(f"\n$ hysparse {shlex.join(arguments)}", flush=True)
    sys.exit(subprocess.call([sys.executable, "-m", "hysparse", *arguments], cwd=folder))
