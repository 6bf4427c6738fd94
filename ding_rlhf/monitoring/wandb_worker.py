"""The program that `wandb_online_logger` starts. It imports nothing of ding_rlhf.

It reads JSON lines: the run's options, an entry for each iteration, and an exit code. It writes {"url": ...} once the
run is open, {"trouble": ...} for an error that wandb goes on from, and {"error": ...} if it gives up. If its input just
ends, the trainer was killed, and it closes the run.
"""

from __future__ import annotations

import contextlib
import io
import json
import os
import struct
import sys
import threading
import zlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1  # of run.json
_SETTINGS = {
    "console": "off",
    "silent": False,  # it would keep its errors to itself
    "x_disable_meta": True,  # it would upload the command line, whose overrides may hold secrets
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
}
_TROUBLE = ("wandb: ERROR", "wandb: WARNING Fatal")  # how it begins such a line
# A .wandb file is a LevelDB log. After a 7-byte header, each record is cut into chunks that cross no block's end.
_BLOCK, _CHUNK_HEADER = 32768, struct.Struct("<IHB")  # checksum, length, kind
_WHOLE, _FIRST, _LAST = 1, 2, 4


def read_records(path: Path) -> Iterator[Any]:
    """The `Record`s of a .wandb file, up to any damage."""
    from wandb.proto.wandb_internal_pb2 import Record

    with path.open("rb") as file:
        place, record = 7, b""
        while block := file.read(_BLOCK):
            while place + _CHUNK_HEADER.size <= len(block):
                checksum, length, kind = _CHUNK_HEADER.unpack_from(block, place)
                chunk = block[place + _CHUNK_HEADER.size :][:length]
                if zlib.crc32(bytes([kind]) + chunk) != checksum:
                    return
                place += _CHUNK_HEADER.size + length
                record = chunk if kind in (_WHOLE, _FIRST) else record + chunk
                if kind in (_WHOLE, _LAST):
                    yield Record.FromString(record)
            place = 0


def _next_step_on_disk(files: Path, run_id: str) -> int:
    records = (record for file in files.glob(f"*run-*/run-{run_id}.wandb") for record in read_records(file))
    return max((record.history.step.num for record in records if record.HasField("history")), default=-1) + 1


def _tell(**news: str | None) -> None:
    with contextlib.suppress(OSError):  # the trainer may be gone
        os.write(1, json.dumps(news).encode() + b"\n")


class _Console(io.TextIOBase):
    def write(self, text: str) -> int:
        if text.startswith(_TROUBLE):
            _tell(trouble=text)
        return len(text)


def _open_run(options: dict[str, Any], files: Path) -> Any:
    import wandb

    note, identity = files / "run.json", {}
    if options["resume"] and note.exists():
        saved = json.loads(note.read_bytes())
        if saved["format_version"] > FORMAT_VERSION:
            raise ValueError(f"{note} was written by a later release. Upgrade ding_rlhf.")
        identity = {"id": saved["id"], "resume": "allow"}
    run = wandb.init(
        **options["init"], **identity, dir=files.parent, allow_val_change=True, settings=wandb.Settings(**_SETTINGS)
    )
    if not identity:
        draft = note.with_suffix(".partial")
        draft.write_text(json.dumps({"format_version": FORMAT_VERSION, "id": run.id}))
        draft.replace(note)
    return run


def _tables(entry: dict[str, Any]) -> dict[str, Any]:
    import wandb

    return {
        name: wandb.Table(["iter", *rows[0]], [[entry["iteration"], *row.values()] for row in rows])
        for name, rows in entry["samples"].items()
    }


def _serve(messages: Iterator[dict[str, Any]]) -> None:
    import filelock

    options = next(messages)
    files = Path(options["folder"], "wandb")
    files.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(files / ".lock"):  # a killed trainer's worker may still be closing the run
        run = _open_run(options, files)
        # wandb's history cannot be rewritten, so an iteration that it holds already is not sent again.
        step = _next_step_on_disk(files, run.id) if run.offline else run.step
        _tell(url=None if run.offline else run.url)
        for message in messages:
            if "exit_code" in message:
                run.finish(message["exit_code"])
                break
            if (iteration := message["iteration"]) >= step:
                run.log({"iter": iteration, **message["metrics"], **_tables(message)}, step=iteration, commit=True)
                step = iteration + 1
        else:
            deadline = threading.Timer(options["timeout"], os._exit, [1])  # nobody is left to end this process
            deadline.daemon = True
            deadline.start()
            run.finish(1)
        if run.offline and _next_step_on_disk(files, run.id) < step:  # wandb itself is silent about that
            raise OSError(f"wandb could not write all of the run to {files}. Is the disk full?")


def main() -> None:
    # A trouble that wandb goes on from, such as a refused upload, it only prints.
    sys.stdout = sys.stderr = _Console()
    try:
        _serve(json.loads(line) for line in sys.stdin if line.endswith("\n"))
    except Exception as error:
        _tell(error=f"{type(error).__name__}: {str(error) or 'wandb gave no reason.'}")


if __name__ == "__main__":
    main()
