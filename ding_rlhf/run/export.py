from __future__ import annotations

import shutil
from pathlib import Path

from ding_rlhf.errors import InputError
from ding_rlhf.model.loading import ModelSource
from ding_rlhf.model.saving import auto_class_of, write_trained
from ding_rlhf.run import model_card
from ding_rlhf.run.checkpoint import Checkpoint


def export_checkpoint(checkpoint: Checkpoint, folder: Path, trust_remote_code: bool = False) -> None:
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{folder} already exists. Give a new or empty folder.")
    checkpoint.verify()
    source = ModelSource(checkpoint.description, trust_remote_code)
    skeleton = source.skeleton(auto_class_of(source.config.architectures[0]))
    tensors = (*checkpoint.tensors("weight/actor.hf."), *checkpoint.tensors("weight/scorer.hf."))
    weights = {name.partition(".hf.")[2]: tensor for name, tensor in tensors}

    def describe(draft: Path) -> None:
        shutil.copytree(checkpoint.description, draft, dirs_exist_ok=True)
        if not (checkpoint.description / model_card.FILE).exists():  # from before checkpoints held one
            model_card.ModelCard().write(draft)

    try:
        write_trained(skeleton, weights, describe, folder.resolve(), trust_remote_code)
    except OSError as error:
        raise InputError(f"Cannot write {folder}: {error.strerror or error}.") from error
