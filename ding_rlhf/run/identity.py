"""What a run is made of: the content behind its config's keys, and the moment that its templates see."""

from __future__ import annotations

import dataclasses
import datetime
import json
import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ding_rlhf.atomic_files import write_file
from ding_rlhf.config.files import is_rubric_file, is_template_file
from ding_rlhf.config.layers import as_dict
from ding_rlhf.config.schema import RunConfig
from ding_rlhf.config.stored import storable
from ding_rlhf.config.validation import without_indices
from ding_rlhf.data.layouts.row_set import RowSet
from ding_rlhf.data.readers.text import read_text
from ding_rlhf.errors import InputError, describe
from ding_rlhf.run import fingerprints
from ding_rlhf.run.fingerprints import Fingerprint
from ding_rlhf.tools.mcp_config import read_servers

FILE = "identity.json"
OWN_TEMPLATE = "the model's chat template"
_SCRIPTS = (".sh", ".js", ".mjs", ".cjs", ".ts")


@dataclass(frozen=True)
class Identity:
    parts: dict[str, Fingerprint]  # by config key
    moment: datetime.datetime
    scale: int = 0  # how often the reward or the evaluation has changed

    @classmethod
    def read(cls, folder: Path) -> Identity | None:
        """None for a run of release 0.2.0 or earlier, and for one that has not begun."""
        if not (folder / FILE).exists():
            return None
        try:
            stored = json.loads((folder / FILE).read_bytes())
            parts = {key: Fingerprint(**part) for key, part in stored["parts"].items()}
            return cls(parts, datetime.datetime.fromisoformat(stored["moment"]), int(stored["scale"]))
        except (OSError, ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(
                f"{folder / FILE} is damaged ({describe(error)}). Put back a copy, or remove it."
            ) from error

    def write(self, folder: Path) -> None:
        stored = dataclasses.asdict(self) | {"moment": self.moment.isoformat()}
        write_file(folder / FILE, json.dumps(stored, indent=1) + "\n")


def template_time(folder: Path) -> datetime.datetime | None:
    """The date of a run's templates. An earlier release kept none, so its latest checkpoint's is the best there is."""
    if identity := Identity.read(folder):
        return identity.moment
    saved = [file.stat().st_mtime for file in folder.glob("ckpt/iter_*/manifest.json")]
    return datetime.datetime.fromtimestamp(max(saved)) if saved else None


def fingerprint_config(cfg: RunConfig, data_sets: Mapping[str, RowSet[Any]]) -> dict[str, Fingerprint]:
    """A fingerprint for each key that stands for more than its own text. It loads no weights."""
    config = as_dict(cfg)
    parts = {key: Fingerprint(rows.digest()) for key, rows in data_sets.items()}
    if hasattr(env := config.pop("data")["train"], "play"):
        parts["env"] = fingerprints.of_object(env)
    try:
        parts |= dict(_named_by(config, "", config))
        if config["chat_template"] is None:
            parts |= _own_template(config["model"].get("actor") or config["model"]["base"])
    except OSError as error:
        raise InputError(f"Cannot read {error.filename}, which the run is made of: {error.strerror}.") from error
    return parts


def _named_by(value: Any, key: str, section: Mapping[str, Any]) -> Iterator[tuple[str, Fingerprint]]:
    """`section` is the one that holds `value`."""
    bare = without_indices(key.split(".")).removeprefix("eval.")
    if value is None or (isinstance(value, list) and not value):
        return
    if bare == "env.mcp":
        yield key, _servers(value, section["paths"])
    elif bare.startswith("env.paths."):
        yield key, _file_or_folder(Path(value))
    elif bare == "reward.judge" and section["url"]:
        return  # the server's name for its model
    elif bare in _READERS:
        yield key, _READERS[bare](value)
    elif isinstance(value, Mapping | list):
        for name, item in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _named_by(item, f"{key}.{name}".lstrip("."), value if isinstance(value, Mapping) else section)
    elif not isinstance(value, str | int | float):  # an object among some `args`
        yield key, fingerprints.of_object(value)


def _code(value: Any) -> Fingerprint:
    if isinstance(value, list):
        return fingerprints.combined(map(_code, value))
    if isinstance(value, str):
        return fingerprints.of_reference(value) if ":" in value else Fingerprint(value)
    return fingerprints.of_object(value)


def _text(is_file: Callable[[str], bool]) -> Callable[[str], Fingerprint]:
    return lambda value: Fingerprint(fingerprints.digest(read_text(Path(value)) if is_file(value) else value))


def _file_or_folder(path: Path) -> Fingerprint:
    if path.is_dir():
        return fingerprints.of_folder(path)
    if not path.is_file():  # a pipe or a socket has no content
        return Fingerprint(path.name)
    return fingerprints.of_code_file(path) if path.suffix == ".py" else fingerprints.of_file(path)


def _model_file(name: str, file: str) -> Path | None:
    """A file of a local model, or of a hub model that is in the cache."""
    if os.path.isdir(name):
        return Path(name, file) if Path(name, file).is_file() else None
    from huggingface_hub import try_to_load_from_cache

    try:
        found = try_to_load_from_cache(name, file)
    except ValueError:  # no hub id: the model was built in Python
        return None
    return Path(found) if isinstance(found, str) else None


def _model(name: str) -> Fingerprint:
    if os.path.isdir(name):
        return fingerprints.of_model(Path(name))
    config = _model_file(name, "config.json")
    return Fingerprint(config.parent.name if config else name)  # the cache names a folder for each commit


def _own_template(model: str) -> dict[str, Fingerprint]:
    template = None
    if file := _model_file(model, "chat_template.jinja"):
        template = read_text(file)
    elif file := _model_file(model, "tokenizer_config.json"):
        template = json.loads(file.read_bytes()).get("chat_template")
    return {OWN_TEMPLATE: Fingerprint(fingerprints.digest(template))}


def _servers(source: Any, paths: Mapping[str, str]) -> Fingerprint:
    """Each MCP server's name and arguments, less secrets, and the code of the scripts among them."""
    found = []
    for server in read_servers(source, paths):
        found.append(Fingerprint(server.name))
        plain = []
        for before, word in zip(["", *server.command], server.command, strict=False):
            module = f"{word.replace('.', '/')}.py" if before == "-m" else word
            file = os.path.join(server.cwd or "", module)
            if os.path.isfile(file) and file.endswith((".py", *_SCRIPTS)):
                found.append(_file_or_folder(Path(file)))
            elif before and not os.path.exists(file):  # the program and other files may move; env.paths has the data
                plain.append(word)
        shown = storable({"env": {"mcp": {server.name: {"command": "", "args": plain}}}})
        found.append(Fingerprint(fingerprints.digest(shown["env"]["mcp"][server.name]["args"])))
    return fingerprints.combined(found)


_READERS: dict[str, Callable[[Any], Fingerprint]] = {
    **dict.fromkeys(["reward.function", "middleware.use", "algorithm"], _code),
    **dict.fromkeys(["learn.estimator", "learn.loss", "learn.aggregation"], _code),
    **dict.fromkeys(["env.use", "env.tools", "env.parser", "env.call_reward"], _code),
    **dict.fromkeys(["reward.model", "reward.judge"], _model),
    "reward.rubric": _text(is_rubric_file),
    "chat_template": _text(is_template_file),
}
