import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import termios
import time
import unicodedata

import psutil
import pytest
import torch
from click.testing import CliRunner
from hypothesis import given
from hypothesis import strategies as st

import tiny
from ding_rlhf.bonus import DPO, PPOF, SFT, RewardTrainer
from ding_rlhf.chat import session as conversation
from ding_rlhf.cli import main
from ding_rlhf.generation import LocalSampler
from ding_rlhf.text import escape_controls

TEMPLATE = "{{ mark }}" + tiny.TEMPLATE
ASKED = ["hello", "why?"]
PAIR = {"chosen": "yes", "rejected": "no"}


def chat(*arguments, lines=("hello",)):
    given = lines if isinstance(lines, bytes) else "".join(f"{line}\n" for line in lines)
    return CliRunner().invoke(main, ["chat", *map(str, arguments)], input=given, catch_exceptions=False)


def outputs(run, file="samples.json"):
    return [sample["output"] for sample in json.loads((run / "eval" / file).read_text())]


@pytest.fixture
def asked(monkeypatch):
    """The text of each prompt that reaches the sampler."""
    seen, stock = [], LocalSampler.complete

    def complete(sampler, requests, params, watch=None):
        seen.extend(sampler.chat.decode(request.prompt_ids, specials=True) for request in requests if watch)
        return stock(sampler, requests, params, watch=watch)

    monkeypatch.setattr(LocalSampler, "complete", complete)
    return seen


@pytest.fixture(scope="module")
def templated(tmp_path_factory):
    return tiny.save(tiny.lm("llama"), tmp_path_factory.mktemp("templated"), tiny.tokenizer(template=tiny.TEMPLATE))


def train(folder, actor, **changes):
    (folder / "prompts.txt").write_text("\n".join(ASKED))
    config = {
        "exp_name": folder / "run",
        "max_iter": 2,
        "precision": "fp32",
        "data": {"train": str(folder / "prompts.txt")},
        "reward": [lambda response: float(response.count("e"))],
        "collect": {"n_prompts": 2, "max_new_tokens": 5, "stop_ids": [3], "repetition_penalty": 1.5},
        "learn": {"learning_rate": 0.05},
        "eval": {"freq": 1, "temperature": 0, "max_new_tokens": 9},
        "checkpoint": {"freq": 1},
    }
    return PPOF(model=actor, cfg=config | {"model": {}} | changes).train().folder


@pytest.fixture(scope="module")
def run(tmp_path_factory, models):
    folder = tmp_path_factory.mktemp("chat")
    (folder / "template.jinja").write_text(TEMPLATE)
    chatting = {"chat_template": str(folder / "template.jinja"), "chat_template_kwargs": {"mark": "7"}}
    run = train(folder, models["llama"], system_prompt="be", **chatting)
    (folder / "template.jinja").unlink()
    return run


def test_a_run_answers_as_its_evaluation_did_and_its_start_as_before_training(run, asked):
    result = chat(run, "--compare", lines=[ASKED[0], "", "/reset", ASKED[1]])
    after, before = outputs(run), outputs(run, "samples_before.json")
    assert after != before
    expected = [f"trained: {new}\0start:   {old}\0" for new, old in zip(after, before, strict=True)]
    assert result.stdout == "".join(expected).replace("\n", "\n" + " " * 9).replace("\0", "\n")
    assert asked == [f"7<bos>s:be<eos>u:{text}<eos>a:" for text in ASKED for _ in range(2)]


@pytest.mark.parametrize("part", ["model", "ckpt", "ckpt/iter_000002"])
def test_each_part_of_a_run_answers_with_the_runs_settings(run, part):
    assert chat(run / part).stdout == outputs(run)[0] + "\n"


def test_an_unfinished_run_answers_from_its_latest_whole_checkpoint_or_its_best(run, tmp_path, caplog):
    live = shutil.copytree(run, tmp_path / "live", ignore=shutil.ignore_patterns("model"))
    assert chat(live).stdout == outputs(run)[0] + "\n"
    (live / "ckpt/iter_000002/state.pt").write_bytes(b"")
    assert chat(live).stdout == chat(run / "ckpt/iter_000001").stdout
    assert "iter_000002 is damaged: state.pt fails its checksum" in caplog.text
    shutil.rmtree(live / "ckpt")
    assert chat(live).stdout == chat(run / "best").stdout != ""


def test_a_checkpoint_that_a_live_run_prunes_gives_way_to_the_next(run, tmp_path, monkeypatch):
    live = shutil.copytree(run, tmp_path / "live", ignore=shutil.ignore_patterns("model", "iter_000002"))

    def export(checkpoint, *arguments, stock=conversation.export_checkpoint):
        if checkpoint.path.name == "iter_000001":
            shutil.copytree(run / "ckpt/iter_000002", live / "ckpt/iter_000002")
            shutil.rmtree(checkpoint.path)
        stock(checkpoint, *arguments)

    monkeypatch.setattr(conversation, "export_checkpoint", export)
    assert chat(live).stdout == outputs(run)[0] + "\n"


def test_overrides_apply_and_the_conversation_is_remembered(run, asked):
    settings = ["system_prompt=go", "collect.max_new_tokens=3", "min_new_tokens=3", "chat_template_kwargs.mark=8"]
    result = chat(run, *settings, lines=b"\xef\xbb\xbfa\r\nb")
    assert asked[1] == f"8<bos>s:go<eos>u:a<eos>a:{result.stdout.splitlines()[0]}<eos>u:b<eos>a:"
    assert "Cut off at max_new_tokens=3" in result.stderr
    sampled = [chat(run, "temperature=9", f"seed={seed}").stdout for seed in (1, 1, 2)]
    assert sampled[0] == sampled[1] != sampled[2]


def test_notes_on_data_and_paths_stay_out_of_a_chat(run, caplog):
    with caplog.at_level("INFO", "ding_rlhf"):
        assert chat(run, "--compare").exit_code == 0
    assert [message for message in caplog.messages if "runs on" in message or "layout" in message] == []


def test_a_conversation_that_outgrows_the_context_says_what_it_drops(templated, asked, caplog):
    lines = ["first " + "x" * 50, "second " + "y" * 30, "third " + "z" * 30, "q" * 130, "last"]
    assert chat(templated, "max_new_tokens=4", lines=lines).exit_code == 0
    assert ["first" in text for text in asked] == [True, True, False, False]
    assert "second" in asked[2]
    dropped = [message for message in caplog.messages if "dropped" in message]
    assert dropped[0].split("'")[1].split()[0] == "first"
    # The line that is too long by itself is not answered, and costs the conversation nothing.
    assert "qqq" not in "".join(asked)
    assert "third" in asked[3]
    assert "That line is skipped: its prompt is longer than the 124 tokens" in caplog.text


def test_a_run_on_plain_text_continues_text_though_its_model_has_a_template(templated, tmp_path, asked, caplog):
    run = train(tmp_path, templated, model={"lora": True})
    for part in ("", "ckpt", "model/adapter"):
        assert chat(run / part, lines=ASKED).stdout == "".join(f"{text}\n" for text in outputs(run))
    (tmp_path / "prompts.txt").unlink()
    assert "plain text" in chat(run).stderr
    assert asked == [*ASKED * 3, "hello"]
    chat(run, "--chat")
    shutil.rmtree(run / "eval")
    chat(run)
    assert asked[-2:] == ["<bos>u:hello<eos>a:"] * 2
    assert "chat is assumed" in caplog.text


@pytest.mark.parametrize(
    ("stage", "row", "prompt"),
    [
        (SFT, {"text": "some words"}, "hello"),
        (SFT, {"instruction": "a", "output": "b"}, "<bos>u:hello<eos>a:"),
        (DPO, {"prompt": "a", **PAIR}, "hello"),
        (DPO, {"instruction": "a", **PAIR}, "<bos>u:hello<eos>a:"),
    ],
)
def test_a_supervised_run_is_asked_as_it_was_trained(stage, row, prompt, templated, tmp_path, asked):
    (tmp_path / "rows.jsonl").write_text(json.dumps(row))
    config = {"model": {"base": templated}, "data": {"train": str(tmp_path / "rows.jsonl")}}
    assert chat(stage(config, exp_name=tmp_path / "run").train().folder, "--compare", "max_new_tokens=2").exit_code == 0
    assert asked == [prompt] * 2


def test_a_run_with_tools_says_that_they_are_not_started(templated, tmp_path, asked):
    def add(a: int) -> int:
        return a

    run = train(tmp_path, templated, env={"tools": [add], "describe_tools": False}, max_iter=1)
    assert "tools or env are not started" in chat(run).stderr
    assert asked == ["<bos>u:hello<eos>a:"]


def test_what_cannot_chat_is_named(run, models, tmp_path):
    config = {"model": {"base": models["llama"]}, "data": {"train": [{"prompt": "a", **PAIR}], "held_out": 0}}
    scorer = RewardTrainer(config, exp_name=tmp_path / "scorer").train().folder
    for arguments, message in [
        ([scorer], "holds a reward model"),
        ([models["scorer"]], "holds a reward model"),
        ([tmp_path], "holds no trained model or checkpoint"),
        ([tmp_path / "absent"], "does not exist"),
        ([run / "config.yaml"], "is a file"),
        ([models["llama"], "--compare"], "starting model is not known"),
        ([run, "temprature=1"], "Did you mean 'temperature'?"),
        ([run, "top_p=2"], "Bad value 2 for 'top_p'"),
        ([run, "max_new_tokens=128"], "no room for a prompt"),
        ([run, "chat_template=absent.jinja"], "absent.jinja"),
    ]:
        result = chat(*arguments)
        assert (result.exit_code, message in result.stderr) == (2, True), result.stderr
    assert "Line 2 of the input is not utf-8 text" in chat(run, lines=b"a\n\xff\n").stderr


def test_a_tasks_name_leads_to_its_latest_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("sentiment-2", "sentiment-10", "sentiment-long-11"):
        (tmp_path / "runs" / name).mkdir(parents=True)
    assert "sentiment does not exist. Did you mean runs/sentiment-10?" in chat("sentiment").stderr


def reciting(text, folder, then_stop=True):
    """A real model that writes `text` after "?", a byte a token, and then stops or begins again."""
    tokenizer = tiny.byte_tokenizer(None)
    ids = tokenizer("?" + text)["input_ids"]
    assert len(set(ids)) == len(ids)
    model = tiny.lm("llama", spread=0, vocab_size=len(tokenizer), max_position_embeddings=10**5)
    with torch.no_grad():
        for place, (token, following) in enumerate(zip(ids, [*ids[1:], 0 if then_stop else ids[1]], strict=True)):
            model.model.embed_tokens.weight[token, place] = model.lm_head.weight[following, place] = 10
    return tiny.save(model, folder, tokenizer)


def test_a_models_text_comes_in_whole_characters_and_cannot_drive_the_terminal(tmp_path):
    result = chat(reciting("é🙂\x1b[2J\r\a\x9b語\n.", tmp_path), lines=["?"])
    assert result.stdout == "é🙂\\x1b[2J\\r\\x07\\x9b語\n.\n"


@given(st.text(st.characters(max_codepoint=0x2100)))
def test_inert_text_has_no_control_character_and_keeps_all_else(text):
    assert all(unicodedata.category(character) != "Cc" or character in "\n\t" for character in escape_controls(text))
    assert escape_controls(text) == text or not text.isprintable()


@pytest.mark.slow
def test_on_a_terminal_answers_stream_ctrl_c_stops_one_and_ctrl_d_leaves(tmp_path):
    ours, theirs = os.openpty()
    model, screen = reciting("é\x1b]0;x\a", tmp_path, then_stop=False), bytearray()

    def take_the_terminal():
        fcntl.ioctl(0, termios.TIOCSCTTY, 0)
        signal.signal(signal.SIGINT, signal.SIG_DFL)

    def press(keys, until):
        start, deadline = len(screen), time.monotonic() + 240
        os.write(ours, keys)
        for text in until:
            while (found := screen.find(text.encode(), start)) < 0:
                assert time.monotonic() < deadline, screen
                assert child.poll() is None, screen
                screen.extend(os.read(ours, 4096) if select.select([ours], [], [], 0.1)[0] else b"")
            start = found
        # Readline sees a signal only while it waits for a key.
        while "> " in until and psutil.Process(child.pid).status() == psutil.STATUS_RUNNING:
            time.sleep(0.01)

    command = [sys.executable, "-m", "ding_rlhf", "chat", model, "max_new_tokens=50000"]
    streams = dict.fromkeys(["stdin", "stdout", "stderr"], theirs)
    child = subprocess.Popen(command, **streams, start_new_session=True, preexec_fn=take_the_terminal)
    try:
        press(b"", ["Ctrl-D leaves", "> "])
        for _ in range(2):
            press(b"?\n", ["é\\x1b]0;x\\x07é"])
            press(b"\x03", ["Stopped.", "> "])
        press(b"\x03", ["Ctrl-D leaves", "> "])
        os.write(ours, b"\x04")
        assert child.wait(240) == 0
    finally:
        child.kill()
        child.wait()
        os.close(ours)
        os.close(theirs)
    assert b"\x1b]" not in screen
    assert b"Traceback" not in screen
