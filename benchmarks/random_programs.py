"""Converts the random programs of the tests by the thousand, and counts the right, refused and wrong files."""

import argparse
import collections
import sys
import tempfile
from pathlib import Path

sys.path.insert(0, str(Path(__file__).parents[1] / "tests"))
import programs

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--count", type=int, default=2000)
parser.add_argument("--first", type=int, default=0, help="the first seed")
options, counts = parser.parse_args(), collections.Counter()
with tempfile.TemporaryDirectory() as folder:
    for seed in range(options.first, options.first + options.count):
        try:
            kind = "right" if (text := programs.outcome(seed, Path(folder))) == "right" else "refused"
        except Exception as error:
            kind, text = "wrong or crashed", f"{type(error).__name__}: {error}"
        counts[kind] += 1
        if kind != "right":
            print(seed, kind, " ".join(text.split())[:400], flush=True)
print(dict(counts))
sys.exit("wrong or crashed" in counts)
