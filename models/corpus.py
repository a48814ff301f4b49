"""Assemble the text that the bundled models train on: English prose, with some Python.

    python models/corpus.py NLTK_DATA corpus.txt

NLTK_DATA holds the unpacked `gutenberg`, `inaugural` and `state_union` corpora. The code is the
top level of the running Python's standard library.
"""

import argparse
import re
import sysconfig
from pathlib import Path

# Verse, plays and scripture are left out: their spelling and layout are not ordinary English.
AUTHORS = ("austen", "bryant", "burgess", "carroll", "chesterton", "edgeworth", "melville")
CODE_CHARACTERS = 1_600_000
CHARACTERS_PER_MODULE = 20_000


def unwrap(text: str) -> str:
    """Join hard-wrapped lines, so that a line break means the end of a paragraph."""
    return "\n".join(" ".join(part.split()) for part in re.split(r"\n\s*\n", text) if part.strip())


def read_ascii(path: Path) -> str:
    return path.read_text(encoding="ascii", errors="ignore")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("nltk_data", type=Path)
    parser.add_argument("out", type=Path)
    args = parser.parse_args()

    corpora = args.nltk_data / "corpora"
    books = [p for p in sorted(corpora.glob("gutenberg/*.txt")) if p.name.startswith(AUTHORS)]
    speeches = sorted([*corpora.glob("inaugural/*.txt"), *corpora.glob("state_union/*.txt")])
    if not books or not speeches:
        parser.error(f"{corpora} lacks the gutenberg, inaugural or state_union corpus: unpack them there")
    modules = sorted(Path(sysconfig.get_path("stdlib")).glob("[a-z]*.py"))
    code = "\n".join(read_ascii(p)[:CHARACTERS_PER_MODULE] for p in modules)[:CODE_CHARACTERS]
    prose = [unwrap(read_ascii(p)) for p in books] + [read_ascii(p).strip() for p in speeches]
    args.out.write_text("\n".join([*prose, code]), encoding="utf-8")


if __name__ == "__main__":
    main()
