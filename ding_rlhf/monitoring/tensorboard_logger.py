"""TensorBoard's event files. They are written without its writer's thread, which prints a traceback when it fails."""

from __future__ import annotations

import re
import struct
import time
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ding_rlhf import defaults
from ding_rlhf.extras import require_extra
from ding_rlhf.framework import Context, Middleware
from ding_rlhf.monitoring.dashboard import DashboardLogger, Entry

_SUFFIX = ".ding_rlhf"  # other programs' event files in the folder are left alone
_HEADER, _FOOTER = struct.Struct("<Q4x"), 4  # of a record: its length and a checksum; and a checksum


def online_logger(folder: str | Path, *, samples: int = defaults.LOGGED_SAMPLES, sample_freq: int = 10) -> Middleware:
    """Writes `ctx.metrics` for TensorBoard, to tensorboard/ in `folder`.

    It adds the text of `samples` answers from each evaluation, and from training every `sample_freq` iterations.
    """
    require_extra("tensorboard", "Logging to TensorBoard")
    return _TensorBoard(folder, samples, sample_freq)


class _TensorBoard(DashboardLogger):
    __name__ = "online_logger"
    _records: Any = None

    def _open(self, ctx: Context, is_resumed: bool, earlier: Iterable[Entry]) -> None:
        from tensorboard.compat.proto.event_pb2 import SessionLog
        from tensorboard.summary.writer.record_writer import RecordWriter

        folder = self._folder / "tensorboard"
        folder.mkdir(parents=True, exist_ok=True)
        files, last_kept = sorted(folder.glob(f"events.out.tfevents.*{_SUFFIX}")), ctx.iteration or -1
        first = max((_rewind(file, last_kept) for file in files if is_resumed), default=-1) + 1
        name = f"events.out.tfevents.{int(time.time()):010d}.{len(files):04d}{_SUFFIX}"  # they are read in name order
        self._records = RecordWriter((folder / name).open("xb"))
        self._add(0, file_version="brain.Event:2")
        # A TensorBoard that is running has read the steps that were cut, and this has it drop them.
        self._add(first, session_log=SessionLog(status=SessionLog.START))
        for entry in earlier:
            if entry["iteration"] >= first:
                self._write(ctx, entry)

    def _write(self, ctx: Context, entry: Entry) -> None:
        from tensorboard.compat.proto.summary_pb2 import Summary
        from tensorboard.plugins.text.summary_v2 import text_pb

        values = [Summary.Value(tag=name, simple_value=value) for name, value in entry["metrics"].items()]
        values += [text_pb(name, verbatim(rows)).value[0] for name, rows in entry["samples"].items()]
        self._add(entry["iteration"], summary=Summary(value=values))

    def _add(self, step: int, **content: Any) -> None:
        from tensorboard.compat.proto.event_pb2 import Event

        self._records.write(Event(wall_time=time.time(), step=step, **content).SerializeToString())
        self._records.flush()

    def _close(self, ctx: Context, has_finished: bool) -> None:
        records, self._records = self._records, None
        if records is not None:
            records.close()


def _rewind(path: Path, last_kept: int) -> int:
    """Cut off the steps after `last_kept`, and any record that a kill tore. Returns the last step left, or -1."""
    from google.protobuf.message import DecodeError
    from tensorboard.compat.proto.event_pb2 import Event

    size, end, last = path.stat().st_size, 0, -1
    with path.open("r+b") as file:
        while end + _HEADER.size <= size:
            (length,) = _HEADER.unpack(file.read(_HEADER.size))
            if not length or file.tell() + length + _FOOTER > size:
                break
            try:
                event = Event.FromString(file.read(length + _FOOTER)[:length])
            except DecodeError:
                break
            if event.HasField("summary"):
                if event.step > last_kept:
                    break
                last = event.step
            end = file.tell()
        file.truncate(end)
    return last


def verbatim(rows: Sequence[Mapping[str, Any]]) -> str:
    """TensorBoard reads text as Markdown. Indented, it is a code block, which nothing inside can close."""
    text = "\n\n".join("\n".join(f"[{name}] {value}" for name, value in row.items()) for row in rows)
    return "\n".join(f"    {line}" for line in re.split(r"\r\n|\r|\n", text))
