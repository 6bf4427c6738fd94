"""A program that loads an exported model with transformers alone, and gives it text in the form it was trained on."""

from __future__ import annotations

from pathlib import Path

from ding_rlhf.data.chat.format import ChatFormat
from ding_rlhf.redaction import redacted

_LOAD = """\
from transformers import {auto_class}, AutoTokenizer

folder = "."  # this folder, or its id on the Hub
tokenizer = AutoTokenizer.from_pretrained(folder{trust})
model = {auto_class}.from_pretrained(folder{trust})
"""
_SCORE = "score = model(**inputs).logits[0, 0].item()\nprint(score)"
_GENERATE = """\
output = model.generate(**inputs, max_new_tokens=32)
print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))"""


def usage(folder: Path, auto_class: str, has_own_code: bool, is_plain: bool, chat: ChatFormat | None) -> str:
    """`is_plain` says that the prompts trained on went through no template, even if the model has one."""
    is_scorer = "Classification" in auto_class
    if is_plain or not (folder / "chat_template.jinja").exists():
        text = '"Hello" + " there."' if is_scorer else '"Hello"'
        inputs = f'inputs = tokenizer({text}, return_tensors="pt")' + "  # a prompt and its answer" * is_scorer
    else:
        inputs = _templated(chat, is_scorer)
    load = _LOAD.format(auto_class=auto_class, trust=", trust_remote_code=True" * has_own_code)
    return "\n".join([load, inputs, _SCORE if is_scorer else _GENERATE])


def _templated(chat: ChatFormat | None, is_scorer: bool) -> str:
    turns = {
        "system": chat and redacted(chat.system_prompt),
        "user": "Hello",
        "assistant": "Hi." if is_scorer else None,
    }
    messages = [f"    { {'role': role, 'content': text}!r}," for role, text in turns.items() if text is not None]
    options = ["messages", *["add_generation_prompt=True"] * (not is_scorer), 'return_tensors="pt"']
    if chat and chat.template_kwargs:
        options.append(f"**{redacted(chat.template_kwargs)!r}")
    return "\n".join(["messages = [", *messages, "]", f"inputs = tokenizer.apply_chat_template({', '.join(options)})"])
