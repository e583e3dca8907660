"""TensorBoard's event files, with the same steps as `metrics.jsonl`.

TensorBoard's own writer would import TensorFlow where that is installed, and its queue dies with a kill.
"""

import os
import struct
import time
from pathlib import Path

from google.protobuf.message import DecodeError  # type: ignore[import-untyped]

from nemo_optim.training.reporting.metrics import EVENTS, Record

_NAME = "events.out.tfevents.{}.nemo-optim"
_HEADER, _FOOTER = struct.Struct("<Q4x"), 4
"""A record is its length, a checksum, the event, and another checksum."""


class EventLog:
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

    def add(self, record: Record) -> None:
        values = [{"tag": tag, "simple_value": value} for tag, value in record.as_scalars().items()]
        self._write(step=record.step, summary={"value": values})

    def close(self, failed: bool) -> None:
        self._writer.close()

    def _write(self, **fields: object) -> None:
        self._writer.write(self._event(wall_time=time.time(), **fields).SerializeToString())


def _drop_steps_after(done: int, path: Path) -> None:
    """Not every reader heeds the mark of a restart. A kill may also have left half of the last record."""
    from tensorboard.compat.proto.event_pb2 import Event

    data, kept = path.read_bytes(), 0
    while (start := kept + _HEADER.size) <= len(data):
        end = start + _HEADER.unpack_from(data, kept)[0]
        try:
            if end == start or end + _FOOTER > len(data) or Event.FromString(data[start:end]).step > done:
                break
        except DecodeError:
            break
        kept = end + _FOOTER
    if kept < len(data):
        os.truncate(path, kept)
