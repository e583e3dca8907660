"""The report: a Markdown file with a section for each stage, to which later calls add."""

import re
from collections.abc import Sequence
from pathlib import Path

from nemo_optim.checkpoint.atomic import replace_text

_GPU_TITLE = "# GPU check\n"
_REHEARSAL_TITLE = (
    "# Rehearsal of the GPU check: NOT A GPU RUN\n\n"
    "The stages ran on the CPU, at tiny sizes, on a simulated device. The times and speeds mean nothing.\n"
    "CUDA graphs, torch.compile and NCCL did not run: eager code and gloo took their place.\n"
)


class Report:
    def __init__(self, path: Path, rehearsal: bool, names: Sequence[str]) -> None:
        """Open the report at `path`, and keep any sections that it already has."""
        self.path, self._title = path, _REHEARSAL_TITLE if rehearsal else _GPU_TITLE
        self._sections = dict.fromkeys(names, ("not run", ""))
        text = path.read_text() if path.exists() else self._title
        if not text.startswith(self._title.partition("\n")[0]):
            kind = "a rehearsal" if rehearsal else "a GPU run"
            raise FileExistsError(f"{path} is not the report of {kind}. Give another folder with --output")
        for section in re.split(r"^## ", text, flags=re.MULTILINE)[1:]:
            heading, _, body = section.partition("\n")
            name, _, status = heading.partition(": ")
            self._sections[name] = status, body.strip("\n")

    def record(self, name: str, status: str, caption: str, notes: str = "") -> None:
        """Replace one stage's section, and write the file."""
        indented = "".join(f"    {line}".rstrip() + "\n" for line in notes.splitlines())
        self._sections[name] = status, f"{caption}\n\n{indented}".strip("\n")
        sections = [f"## {key}: {state}\n\n{body}\n" for key, (state, body) in self._sections.items() if body]
        replace_text(self.path, "\n".join([self.overview(), *sections]))

    def overview(self) -> str:
        rows = "".join(f"| {name} | {status} |\n" for name, (status, _) in self._sections.items())
        return f"{self._title}\n| Stage | Result |\n|---|---|\n{rows}"
