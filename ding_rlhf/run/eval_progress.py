"""An evaluation in parts, each kept on disk until the whole is done."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import logging
import time
from collections.abc import Callable, Sequence
from pathlib import Path

from ding_rlhf.atomic_files import atomic_folder
from ding_rlhf.data.batch import EpisodeBatch
from ding_rlhf.distributed import ranks
from ding_rlhf.envs.chat import Draw
from ding_rlhf.errors import InputError
from ding_rlhf.run import plain_state
from ding_rlhf.strict_json import json_line

log = logging.getLogger(__name__)
_LOG_SECONDS = 10


def answer_in_parts(
    draws: Sequence[Draw], size: int, answer: Callable[[Sequence[Draw]], EpisodeBatch], folder: Path
) -> EpisodeBatch | None:
    """`answer` on `size` draws at a time, but for those that `folder` already holds. Only rank 0 gets the batch."""
    parts = [_Part(draws[start : start + size], folder) for start in range(0, len(draws), size)]
    are_kept = ranks.on_main(lambda: [part.load() for part in parts])
    done, told = (
        sum(len(part.draws) for part, is_kept in zip(parts, are_kept, strict=True) if is_kept),
        time.monotonic(),
    )
    if done:
        log.info("Going on with an interrupted evaluation: %d of %d prompts are done.", done, len(draws))
    for part in [part for part, is_kept in zip(parts, are_kept, strict=True) if not is_kept]:
        batch = answer(part.draws)
        if ranks.is_main():
            part.keep(batch)
        done += len(part.draws)
        if time.monotonic() - told > _LOG_SECONDS:
            told = time.monotonic()
            log.info("%d of %d prompts are done.", done, len(draws))
    return EpisodeBatch.concat([part.batch for part in parts]) if ranks.is_main() else None


class _Part:
    """Its name comes from its rows' content, so that a changed row is answered again."""

    batch: EpisodeBatch

    def __init__(self, draws: Sequence[Draw], folder: Path) -> None:
        content = json_line({"draws": [(draw.number, draw.ids, draw.row.columns) for draw in draws]})
        self.draws, self._file = draws, folder / hashlib.sha256(content.encode()).hexdigest()[:24] / "batch.pt"

    def keep(self, batch: EpisodeBatch) -> None:
        self.batch = batch
        # Rows may hold what the safe loader refuses, such as dates. The draws have them anyway.
        stored = dataclasses.replace(batch, rows=[], prompts=[])
        own = {draw.number: draw.row.prompt for draw in self.draws}
        asked = zip(batch.group_ids.tolist(), batch.prompts, strict=True)
        posed = json_line({"by_env": [None if prompt == own[number] else prompt for number, prompt in asked]})
        with atomic_folder(self._file.parent) as draft:
            (draft / self._file.name).write_bytes(plain_state.dumps({"batch": stored, "posed": posed}))

    def load(self) -> bool:
        if not self._file.exists():
            return False
        try:
            content = plain_state.loads(self._file.read_bytes(), str(self._file))
        except InputError:
            log.warning("%s is damaged, so its prompts are answered again.", self._file)
            return False
        by_number, stored = {draw.number: draw.row for draw in self.draws}, content["batch"]
        rows = [by_number[number] for number in stored.group_ids.tolist()]
        by_env = json.loads(content["posed"])["by_env"]
        prompts = [row.prompt if posed is None else posed for row, posed in zip(rows, by_env, strict=True)]
        self.batch = dataclasses.replace(stored, rows=[row.columns for row in rows], prompts=prompts)
        return True
