"""What a stage is given: its settings, a scratch folder, and a way to add lines to the report."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]


class CheckError(Exception):
    """A stage found a wrong result."""


def require(condition: object, problem: str) -> None:
    if not condition:
        raise CheckError(problem)


@dataclass
class Context:
    scratch: Path
    """An empty folder, deleted when the stage ends."""
    rehearsal: bool
    """Whether the device is simulated. A stage must then use tiny sizes."""
    model: str
    """The entry of `recipes.MODELS` on which steps are timed."""
    failed: bool = False

    @property
    def notes(self) -> Path:
        return self.scratch / "notes.txt"

    def note(self, text: str) -> None:
        """Add text to the report and the log. It is written at once, so it survives a crash or a timeout."""
        print(text, flush=True)
        with self.notes.open("a") as file:
            file.write(text + "\n")

    def fail(self, problem: str) -> None:
        self.failed = True
        self.note(f"FAILED {problem}")

    @contextmanager
    def attempt(self, label: str) -> Iterator[None]:
        """Run one part of a stage. If it raises, the stage fails, but its other parts still run."""
        try:
            yield
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            self.fail(f"{label}: {type(error).__name__}: {first_line}")
