"""The manual's pages, as prose and blocks. docs/testing.md gives the rules that they follow."""

import re
import textwrap
from pathlib import Path
from typing import NamedTuple

CHECKOUT = Path(__file__).resolve().parents[2]
# The word after the language of a block that runs. Each but the first is a marker.
TIERS = ("", "slow", "all_models")
# The word after the language of one that does not, and why.
REASONS = {
    "signature": "it shows a function's parameters",
    "synopsis": "it shows a command's options",
    "excerpt": "it is part of a source file",
    "gpu": "it needs a GPU",
    "checkout": "it needs what make builds in the checkout",
    "interactive": "it needs a terminal",
}
SHELLS = ("sh", "console")
OTHER_LANGUAGES = ("text", "c", "cpp", "cmake", "json", "toml", "mlir", "tablegen", "diff")
# Their blocks run in another test, or come from the dialect's definitions.
TESTED_ELSEWHERE = {
    "docs/backend-tutorial.md": "tests/backends/test_tutorial.py",
    "docs/dialect.md": "tests/dialect/test_definitions.py",
}

_FENCE = re.compile(r"^( *)```(.*)\n((?:.*\n)*?)\1```$", re.MULTILINE)


class Block(NamedTuple):
    page: str
    line: int
    language: str
    word: str
    text: str

    def __str__(self):
        return f"{self.page}:{self.line}"

    @property
    def is_code(self):
        return self.language in (*SHELLS, "python")

    @property
    def runs(self):
        return self.is_code and self.word in TIERS


class Page(NamedTuple):
    name: str
    text: str

    def __str__(self):
        return self.name

    @property
    def blocks(self):
        return [
            Block(
                self.name,
                self.text.count("\n", 0, fence.start()) + 1,
                *fence[2].partition(" ")[::2],
                textwrap.dedent(fence[3]),
            )
            for fence in _FENCE.finditer(self.text)
        ]

    @property
    def prose(self):
        return _FENCE.sub("", self.text)

    @property
    def spans(self):
        """The code within the prose."""
        return [" ".join(span.split()) for span in re.findall(r"`([^`]+)`", self.prose)]

    @property
    def links(self):
        return re.findall(r"\]\(([^)\s]+)\)", re.sub(r"`[^`]+`", "", self.prose))

    @property
    def anchors(self):
        """As GitHub makes them from the headings."""
        anchors, names = set(), []
        for heading in re.findall(r"(?m)^#+ (.*)", self.prose):
            name = re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")
            anchors.add(f"{name}-{names.count(name)}" if name in names else name)
            names.append(name)
        return anchors


def read_page(path):
    return Page(str(path.relative_to(CHECKOUT)), path.read_text())


PAGES = [read_page(path) for path in [CHECKOUT / "README.md", *sorted(CHECKOUT.glob("docs/*.md"))]]
BLOCKS = [block for page in PAGES if page.name not in TESTED_ELSEWHERE for block in page.blocks]
