"""Writes TensorBoard's event files, with the same steps as `metrics.jsonl`.

TensorBoard's own writer would import TensorFlow where that is installed, and a kill loses its queue.
"""

import os
import time
from contextlib import suppress
from pathlib import Path

from nemo_optim.training.config.paths import EVENTS
from nemo_optim.training.reporting.metrics import StepMetrics

_NAME = "events.out.tfevents.{}.nemo-optim"
_FRAMING_BYTES = 16  # a record's length and its two checksums


class TensorBoardLogger:
    def __init__(self, run_folder: Path, done: int) -> None:
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = run_folder / EVENTS
        folder.mkdir(exist_ok=True)
        earlier = list(folder.glob(_NAME.format("[0-9]" * 10)))
        for path in earlier:
            _drop_steps_after(done, path)
        # Readers take the files in order of name, and another node's clock may be behind.
        stamp = max([int(time.time()), *(int(path.name.split(".")[3]) + 1 for path in earlier)])
        self._event = Event
        self._writer = RecordWriter((folder / _NAME.format(f"{stamp:010d}")).open("xb", buffering=0))
        self._write(file_version="brain.Event:2")
        # For a TensorBoard that is running, and has already read the steps that were just dropped.
        self._write(step=done + 1, session_log=SessionLog(status=SessionLog.START))

    def add(self, record: StepMetrics) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in record.as_scalars().items()]
        self._write(step=record.step, summary={"value": values})

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())


def _drop_steps_after(done: int, path: Path) -> None:
    """Truncate a file after step `done`, or at a partial record. Some readers ignore `SessionLog.START`."""
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.compat.tensorflow_stub import errors, pywrap_tensorflow

    reader, size = pywrap_tensorflow.PyRecordReader_New(str(path)), 0
    with suppress(errors.OutOfRangeError, errors.DataLossError):
        while reader.GetNext() or Event.FromString(reader.record()).step <= done:
            size += len(reader.record()) + _FRAMING_BYTES
    if size < path.stat().st_size:
        os.truncate(path, size)
