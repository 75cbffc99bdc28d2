"""Tests compare.py through its command line."""

import json
import subprocess
import sys
import tempfile
import unittest
from pathlib import Path


class Compare(unittest.TestCase):
    def setUp(self) -> None:
        folder = tempfile.TemporaryDirectory()
        self.addCleanup(folder.cleanup)
        self.folder = Path(folder.name)

    def write(self, name: str, medians: dict[str, float], **fields: object) -> None:
        rows = [
            {"section": "later", "name": row, "unit": "L", "median": value, **fields}
            for row, value in medians.items()
        ]
        path = self.folder / name
        path.parent.mkdir(exist_ok=True)
        path.write_text(json.dumps({"hardware": "a GPU", "rows": rows}))

    def compare(self, *arguments: str) -> tuple[int, str]:
        command = [sys.executable, Path(__file__).resolve().with_name("compare.py"), *arguments]
        done = subprocess.run(command, cwd=self.folder, capture_output=True, text=True)
        return done.returncode, " ".join((done.stdout + done.stderr).split())

    def test_only_a_row_that_is_worse_by_over_the_tolerance_fails(self) -> None:
        self.write("a", {"pause": 1, "resume": 1})
        self.write("b", {"pause": 1.03, "resume": 0.5})
        self.write("c", {"pause": 1, "resume": 1.04})
        assert self.compare("a", "b")[0] == 0
        status, text = self.compare("a", "b", "c")
        assert status == 1
        assert "resume L 1.000 0.500 -50.0% 1.040 +4.0% WORSE" in text
        assert self.compare("a", "b", "c", "--tolerance", "5")[0] == 0

    def test_a_row_that_either_run_lacks_fails(self) -> None:
        self.write("a", {"pause": 1, "resume": 1})
        self.write("b", {"pause": 1})
        for runs in (("a", "b"), ("b", "a")):
            status, text = self.compare(*runs)
            assert status == 1
            assert "1 missing" in text

    def test_a_reference_row_is_shown_and_not_judged(self) -> None:
        self.write("a", {"copy": 1}, reference=True, ms=100)
        self.write("b", {"copy": 2}, reference=True, ms=150)
        status, text = self.compare("a", "b")
        assert status == 0
        assert "+100.0% (ms +50.0%) reference" in text

    def test_a_folder_gives_the_median_of_its_files(self) -> None:
        self.write("a", {"pause": 2})
        for value in (1, 2, 9):
            self.write(f"b/{value}.json", {"pause": value})
        assert "pause L 2.000 2.000 +0.0%" in self.compare("a", "b")[1]

    def test_a_run_with_no_rows_is_refused(self) -> None:
        self.write("a", {})
        status, text = self.compare("a", "a")
        assert status == 2
        assert "no rows" in text


if __name__ == "__main__":
    unittest.main()
