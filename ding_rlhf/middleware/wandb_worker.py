"""The program that `wandb_online_logger` starts. It imports nothing of ding_rlhf.

It reads JSON lines: the run's options, an entry for each iteration, and an exit code. It writes {"url": ...} once the
run is open, and {"error": ...} if it fails. If its input just ends, the trainer was killed, and it closes the run.
"""

from __future__ import annotations

import contextlib
import json
import os
import struct
import sys
import threading
import zlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

FORMAT_VERSION = 1  # of run.json
_SETTINGS = {
    "console": "off",
    "silent": True,
    "x_disable_meta": True,  # it would upload the command line, whose overrides may hold secrets
    "x_save_requirements": False,
    "disable_git": True,
    "save_code": False,
}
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


def _open_run(options: dict[str, Any], files: Path) -> Any:
    import wandb

    note, identity = files / "run.json", {}
    if options["resume"] and note.exists():
        saved = json.loads(note.read_bytes())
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


def _serve(messages: Iterator[dict[str, Any]], tell: Callable[..., None]) -> None:
    import filelock

    options = next(messages)
    files = Path(options["folder"], "wandb")
    files.mkdir(parents=True, exist_ok=True)
    with filelock.FileLock(files / ".lock"):  # a killed trainer's worker may still be closing the run
        run = _open_run(options, files)
        # wandb's history cannot be rewritten, so an iteration that it holds already is not sent again.
        step = _next_step_on_disk(files, run.id) if run.offline else run.step
        tell(url=None if run.offline else run.url)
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
    pipe = os.dup(sys.stdout.fileno())
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())  # what wandb prints must not pass for an answer

    def tell(**news: str | None) -> None:
        with contextlib.suppress(OSError):
            os.write(pipe, json.dumps(news).encode() + b"\n")

    try:
        _serve((json.loads(line) for line in sys.stdin if line.endswith("\n")), tell)
    except Exception as error:
        tell(error=f"{type(error).__name__}: {' '.join(str(error).split())[:500]}")


if __name__ == "__main__":
    main()
