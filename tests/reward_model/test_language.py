import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf.reward_model import LanguageRewardModel

PROMPTS = ["hello", "hello", "a much longer prompt", "a<eos>b", "x"]
RESPONSES = [" there", " the end<eos>", "", " c", "yz"]
BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32}
LABELS = {"num_labels": 2, "id2label": {0: "NEGATIVE", 1: "POSITIVE"}}


def direct(model, tokenizer, text, specials=True):
    return model(input_ids=tokenizer(text, add_special_tokens=specials, return_tensors="pt").input_ids).logits[0]


@pytest.mark.parametrize(
    ("kind", "options", "packed"),
    [
        ("gpt2", {}, True),
        ("gpt2", {"pad_token_id": 0}, True),
        ("llama", {"pad_token_id": 0}, True),
        ("bloom", {}, False),
        ("bert", {**BERT, "pad_token_id": 2}, False),
    ],
)
def test_scores_equal_a_direct_call_on_prompt_plus_answer(kind, options, packed, tmp_path):
    model, tokenizer = tiny.classifier(kind, **options), tiny.tokenizer(bos=True)
    reward = LanguageRewardModel(tiny.save(model, tmp_path, tokenizer), precision="fp32", token_budget=30)
    expected = [direct(model, tokenizer, p + r).item() for p, r in zip(PROMPTS, RESPONSES, strict=True)]
    assert reward.estimate(PROMPTS, RESPONSES) == pytest.approx(expected, abs=1e-4)
    assert reward.model.packed == packed


def test_a_label_gives_its_probability(tmp_path):
    model = tiny.classifier("bert", pad_token_id=2, **BERT, **LABELS)
    folder = tiny.save(model, tmp_path)
    expected = direct(model, tiny.tokenizer(), "ab").softmax(0)[1].item()
    for label in ("POSITIVE", 1):
        assert LanguageRewardModel(folder, label, precision="fp32").estimate(["a"], ["b"]) == pytest.approx([expected])
    for label, message in ((None, "NEGATIVE, POSITIVE"), ("positive", "Did you mean 'POSITIVE'")):
        with pytest.raises(InputError, match=message):
            LanguageRewardModel(folder, label)


def test_messages_go_through_its_own_template_with_one_start_token():
    model, tokenizer = tiny.classifier(), tiny.tokenizer(bos=True, template=tiny.TEMPLATE)
    reward = LanguageRewardModel(model, tokenizer=tokenizer, chat_template="{{ 'the actor has another' }}")
    expected = direct(model, tokenizer, "<bos>u:hi<eos>a:yo<eos>", specials=False).item()
    assert reward.estimate([[{"role": "user", "content": "hi"}]], ["yo"]) == pytest.approx([expected], abs=1e-5)


def test_it_reads_text_in_its_own_vocabulary_and_overlong_text_keeps_the_answer(caplog):
    model, tokenizer = tiny.classifier("gpt2"), tiny.tokenizer(bos=True, characters=tiny.CHARACTERS[::-1])
    reward = LanguageRewardModel(model, tokenizer=tokenizer, name="judge", max_tokens=12)
    collect, score, *_ = runs.up_to_advantages(runs.make_policy(), reward, n_prompts=8, answers=1)

    def plain_answers(ctx):
        ctx.train_data.responses = ["abcdefgh"[:length] for length in range(1, 9)]

    ctx = runs.run([collect, plain_answers, score])[0]
    texts = [p + r for p, r in zip(ctx.train_data.prompts, ctx.train_data.responses, strict=True)]
    expected = [direct(model, tokenizer, text[-11:]).item() for text in texts]
    assert ctx.train_data.scores.tolist() == pytest.approx(expected, abs=1e-5)
    assert 0 < ctx.metrics["reward/judge/cut/mean"] == sum(len(text) > 11 for text in texts) / 8
    assert "lose their start" in caplog.text


def test_an_overlong_conversation_loses_whole_old_turns_and_keeps_its_system_message():
    reward = LanguageRewardModel(tiny.classifier(), tokenizer=tiny.tokenizer(template=tiny.TEMPLATE), max_tokens=20)
    turns = [("system", "be"), ("user", "an old question"), ("assistant", "old"), ("user", "hi")]
    messages = [{"role": role, "content": text} for role, text in turns]
    whole, short = reward.estimate([messages, [messages[0], messages[3]]], ["yo", "yo"])
    assert whole == pytest.approx(short, abs=1e-5)


@pytest.mark.parametrize("name", ["reward_head", "value_head", "v_head.summary"])
def test_a_causal_lm_with_an_added_head(name, tmp_path):
    model, head = tiny.lm("llama"), torch.randn(1, 32)
    file = f"{tiny.save(model, tmp_path)}/model.safetensors"
    save_file({**load_file(file), f"{name}.weight": head}, file, {"format": "pt"})
    expected = (model.model(torch.tensor([[3, 4, 5]]))[0][0, -1] @ head[0]).item()
    assert LanguageRewardModel(tmp_path, precision="fp32").estimate(["ab"], ["c"]) == pytest.approx(
        [expected], abs=1e-5
    )


def test_a_model_with_no_trained_head_is_refused_before_its_weights_load(models, monkeypatch):
    monkeypatch.setattr(transformers.PreTrainedModel, "from_pretrained", lambda *a, **k: pytest.fail("loaded"))
    with pytest.raises(InputError, match="no trained head"):
        LanguageRewardModel(models["actor"])


def test_a_models_own_code_runs_only_when_asked(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}')
    (tmp_path / "own.py").write_text("raise SystemExit('ran')")
    with pytest.raises(InputError, match="Set trust_remote_code"):
        LanguageRewardModel(tmp_path)
