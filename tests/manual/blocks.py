"""Reads the code blocks of the manual, and says how each is checked. See docs/contributing.md."""

import re
from dataclasses import dataclass
from pathlib import Path
from textwrap import dedent

import tomllib

ROOT = Path(__file__).resolve().parents[2]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
# For each page, a text that only the blocks which are not run contain, and the reason.
NOT_RUN = tomllib.loads((ROOT / "tests/manual/not_run.toml").read_text())
NOT_CODE = {"json", "mermaid", "text"}


@dataclass(frozen=True)
class Block:
    page: Path
    line: int
    language: str
    code: str

    def __str__(self) -> str:
        return f"{self.page.relative_to(ROOT)}:{self.line}"

    @property
    def is_listed(self) -> bool:
        return any(text in self.code for text in NOT_RUN.get(self.page.name, {}))

    @property
    def is_program(self) -> bool:
        """Whether it can be run as it stands."""
        if self.language == "python":
            return self.code.startswith(("import ", "from "))
        return self.language == "sh" or (self.language in ("c", "cpp") and "int main(" in self.code)

    @property
    def file_name(self) -> str | None:
        """The name that a comment on its first line gives it, for the page's commands to use."""
        match = re.match(r"(?://|#) (\w+\.\w+)\n", self.code)
        return match[1] if match else None


def blocks_of(page: Path) -> list[Block]:
    text = page.read_text()
    return [
        Block(page, text.count("\n", 0, match.start()) + 1, match[1], dedent(match[2]))
        for match in re.finditer(r"^ *```(\w*)\n(.*?)^ *```", text, re.MULTILINE | re.DOTALL)
        if match[1] not in NOT_CODE
    ]
