"""The Python examples of the manual."""

import re
from pathlib import Path

ROOT = Path(__file__).parents[1]


def examples(page, section=None):
    """Of a page such as "docs/onnx.md", or of the section with that heading."""
    text = (ROOT / page).read_text()
    if section:
        text = text.split(f"\n## {section}\n")[1].split("\n## ")[0]
    return re.findall(r"^```python\n(.*?)^```", text, re.DOTALL | re.MULTILINE)


def run_examples(page, section=None, **names):
    """Run them in one namespace, which starts with what the page leaves to its reader, and return it."""
    for example in examples(page, section):
        exec(example, names)
    return names
