import json
from pathlib import Path

import pytest
import torch
import transformers
from click.testing import CliRunner
from safetensors.torch import save_file
from torch.nn import functional

import launching
import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf.bonus import DPO, PPOF, SFT, RewardTrainer
from ding_rlhf.cli import main
from ding_rlhf.config.layers import merge
from ding_rlhf.generation import Request, SamplingParams
from ding_rlhf.policy.update import update
from ding_rlhf.reward_model import LanguageRewardModel
from ding_rlhf.rl_utils import preference

TURNS = [("user", "hi"), ("assistant", "yo"), ("user", "and?"), ("assistant", "no more")]
CHATS = [{"messages": [{"role": role, "content": text} for role, text in TURNS[:end]]} for end in (2, 4)]
PAIRS = [{"prompt": f"q{n}:", "chosen": "good" + "!" * (n % 3), "rejected": "bad" + "?" * (n % 5)} for n in range(30)]
RANKED = [{"instruction": "a", "output": ["best", "fair one", "no"]}, {"instruction": "bb", "output": ["x", "yy"]}]
BERT = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 4, "intermediate_size": 32, "pad_token_id": 2}


@pytest.fixture
def stage(config, models):
    return {
        "exp_name": "run",
        "precision": "fp32",
        "model": {"base": models["actor"]},
        "learn": {"learning_rate": 3e-3},
    }


def accumulated(agent):
    term = agent.loss.loss_term([agent.loss.encode(row) for row in agent.train_rows])
    metrics = update(agent.policy, term, step=False).metrics
    return metrics["loss"], {name.partition(".hf.")[2]: g for name, g in runs.gradients(agent.policy).items()}


def assert_plain(agent, loss, model):
    loss.backward()
    found, gradients = accumulated(agent)
    assert found == pytest.approx(loss.item(), abs=1e-5)
    torch.testing.assert_close(gradients, {name: p.grad for name, p in model.named_parameters()}, atol=2e-5, rtol=1e-4)


def ids(text):
    return tiny.tokenizer()(text).input_ids


@pytest.mark.parametrize("token_budget", [1, 999])
def test_sft_trains_the_assistants_tokens_and_its_end_of_turn_in_every_turn(token_budget, stage):
    agent = SFT(
        merge(
            stage, {"data": {"train": CHATS}, "chat_template": tiny.TEMPLATE, "model": {"token_budget": token_budget}}
        )
    )
    first, second, stock = "<bos>u:hi<eos>a:", "<bos>u:hi<eos>a:yo<eos>u:and?<eos>a:", tiny.lm()
    answers = [(first, "yo<eos>"), (first, "yo<eos>"), (second, "no more<eos>")]
    assert_plain(agent, -torch.cat([tiny.stock_log_probs(stock, ids(p), ids(a)) for p, a in answers]).mean(), stock)


def test_sft_checks_no_sampler_until_a_users_step_asks_for_one(stage, caplog):
    caplog.set_level("INFO", "ding_rlhf")
    policy = SFT(merge(stage, {"data": {"train": CHATS}})).policy
    assert "The sampler" not in caplog.text
    ((answer,),) = policy.sampler.complete([Request([5, 6])], SamplingParams(4))
    expected = tiny.stock_log_probs(tiny.lm(), [5, 6], answer.ids)
    assert answer.log_probs == pytest.approx(expected.tolist(), abs=1e-4)
    assert "Sampling with a shared KV cache" in caplog.text


def test_a_base_model_tuned_on_chat_stops_at_its_end_of_turn_under_stock_generate(stage):
    tokenizer = tiny.tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<end>"]})
    base = tiny.save(tiny.lm(spread=0.05, vocab_size=len(tokenizer)), "base", tokenizer)
    changes = {"max_epochs": 40, "model": {"base": base}, "data": {"train": CHATS}, "learn": {"learning_rate": 1e-2}}
    config = merge(stage, {**changes, "chat_template": tiny.TEMPLATE.replace("{{ eos_token }}", "<end>")})
    for _ in range(2):  # the second has no step left, and must export the same
        SFT(config, resume=True).train()
        tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
        inputs = tokenizer.apply_chat_template(
            CHATS[0]["messages"][:1], add_generation_prompt=True, return_tensors="pt"
        )
        output = transformers.AutoModelForCausalLM.from_pretrained("run/model").generate(**inputs, max_new_tokens=20)
        assert tokenizer.decode(output[0]) == "<bos>u:hi<end>a:yo<end>"


@pytest.mark.parametrize(("path", "token_budget"), [("auto", 1), ("auto", 999), ("plain", 30)])
def test_the_reward_loss_is_bradley_terry_with_margins_and_centring(path, token_budget, stage, models):
    rows = [{**pair, "margin": number / 2} for number, pair in enumerate(PAIRS[:3])]
    model = {"base": models["scorer"], "path": path, "token_budget": token_budget}
    agent = RewardTrainer(
        merge(stage, {"model": model, "data": {"train": rows, "held_out": 0}, "centring_weight": 0.1})
    )
    stock = tiny.classifier()
    chosen, rejected = (
        torch.cat([stock(torch.tensor([ids(row["prompt"] + row[side])])).logits[0] for row in rows])
        for side in ("chosen", "rejected")
    )
    loss = -functional.logsigmoid(chosen - rejected - torch.tensor([0, 0.5, 1])) + 0.1 * (chosen + rejected) ** 2
    assert_plain(agent, loss.mean(), stock)


def test_dpo_on_ranked_lists_is_the_papers_loss_over_every_two_answers(stage):
    agent = DPO(merge(stage, {"data": {"train": RANKED}, "chat_template": tiny.TEMPLATE, "beta": 0.3}))
    stock, reference = tiny.lm(), tiny.lm(seed=4)
    agent.policy.reference.hf.load_state_dict(reference.state_dict())

    def loss(prompt, *answers):
        pairs = [(ids(f"<bos>u:{prompt}<eos>a:"), ids(f"{answer}<eos>")) for answer in answers]
        ratios = [(tiny.stock_log_probs(stock, *pair) - tiny.stock_log_probs(reference, *pair)).sum() for pair in pairs]
        return -functional.logsigmoid(0.3 * (ratios[0] - ratios[1]))

    ranked = (loss("a", "best", "fair one") + loss("a", "best", "no") + loss("a", "fair one", "no")) / 3
    assert_plain(agent, (ranked + loss("bb", "x", "yy")) / 2, stock)


def test_a_shared_prompt_is_computed_once(stage):
    agent, fed = (
        RewardTrainer(merge(stage, {"data": {"train": [{**PAIRS[0], "prompt": "p" * 50}], "held_out": 0}})),
        [],
    )
    agent.policy.model.scorer.hf.get_input_embeddings().register_forward_hook(lambda m, i, o: fed.append(i[0].numel()))
    accumulated(agent)
    assert fed == [50 + len("good") + len("bad")]


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_a_trained_reward_model_is_reported_scores_the_same_in_stock_transformers_and_serves_ppo(kind, stage, config):
    if kind == "bert":
        stage["model"]["base"] = tiny.save(tiny.build(transformers.AutoModel, tiny.config("bert", **BERT)), "encoder")
    file = launching.write(
        merge(stage, {"max_epochs": 4, "data": {"train": [*PAIRS, {**PAIRS[0], "rejected": "good"}]}})
    )
    result = CliRunner().invoke(main, ["train-reward", file, "data.held_out=0.2"], catch_exceptions=False)
    assert all(word in result.output for word in ("held-out", "longer-is-better", "calibration"))
    summary = json.loads(Path("run/eval/summary.json").read_text())
    assert (summary["accuracy"], summary["comparisons"]) == (1, 6)
    tokenizer = transformers.AutoTokenizer.from_pretrained("run/model")
    stock = transformers.AutoModelForSequenceClassification.from_pretrained("run/model")
    expected = (
        stock(**tokenizer(["q:good", "a longer one:bad"], padding=True, return_tensors="pt")).logits[:, 0].tolist()
    )
    scores = LanguageRewardModel("run/model", precision="fp32").estimate(["q:", "a longer one:"], ["good", "bad"])
    assert scores == pytest.approx(expected, abs=1e-4)
    assert tokenizer.get_vocab() == tiny.tokenizer().get_vocab()
    critic = "run/model" if kind == "gpt2" else "shared"
    PPOF(cfg=merge(config, {"model": {"critic": critic}, "reward": [{"model": "run/model"}]}), exp_name="ppo").train(1)
    assert CliRunner().invoke(main, ["export", "run", "exported"]).exit_code == 0
    runs.assert_identical(runs.weights("exported"), runs.weights("run/model"))


def test_a_reward_model_trained_on_messages_exports_the_template_it_read_them_with(stage):
    agent = RewardTrainer(merge(stage, {"data": {"train": RANKED, "eval": RANKED}}))
    agent.train()
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "best"}]
    stock_ids = transformers.AutoTokenizer.from_pretrained("run/model").apply_chat_template(messages)["input_ids"]
    prompt, answer = agent.loss.encode(agent.train_rows[0]).pairs[0]
    assert stock_ids == [*prompt, *answer[:-1]]


@pytest.mark.parametrize(("command", "agent"), [("sft", SFT), ("dpo", DPO), ("train-reward", RewardTrainer)])
def test_each_stage_learns_and_resumes_exactly(command, agent, stage):
    config = merge(stage, {"max_iter": 9, "data": {"train": PAIRS[5:], "eval": PAIRS[:5]}, "lr_schedule": "constant"})
    result = agent(config, exp_name="whole").train()
    assert [row["iter"] for row in result.metrics] == list(range(10))
    losses = [row["eval/loss"] for row in result.metrics if "eval/loss" in row]
    assert result.evaluation["loss"] == losses[-1]
    assert losses[-1] < 0.8 * losses[0]
    for arguments in (["max_iter=4"], ["--resume"]):
        assert CliRunner().invoke(main, [command, launching.write(config), *arguments]).exit_code == 0
    runs.assert_identical(runs.weights("run/model"), runs.weights("whole/model"))


@pytest.mark.parametrize("agent", [SFT, DPO, RewardTrainer])
def test_overlong_rows_are_cut_or_skipped_and_counted(agent, stage, caplog):
    rows = [*PAIRS[:2], {**PAIRS[0], "prompt": "p" * 200}, {**PAIRS[1], "chosen": "c" * 200}]
    for rule, key in (("cut", "data/cut"), ("skip", "data/skipped")):
        agent(merge(stage, {"data": {"train": rows, "overlong": rule, "held_out": 0}}), exp_name=rule).train()
        assert runs.lines(f"{rule}/metrics.jsonl")[-1][key] == 2
    assert "2 were cut to 128 tokens" in caplog.text
    with pytest.raises(InputError, match="nothing was trained"):
        agent(merge(stage, {"data": {"train": rows[2:], "overlong": "skip", "held_out": 0}})).train()


def test_the_reports_figures():
    gaps = torch.logit(torch.tensor([0.92] * 3 + [0.08] + [0.5] * 4))
    assert preference.accuracy(gaps) == (3 + 2) / 8
    assert preference.calibration_error(gaps) == pytest.approx((0.92 - 0.75) / 2)
    assert [preference.gap_correlation(gaps, other) for other in (3 * gaps, -gaps, 0 * gaps)] == pytest.approx(
        [1, -1, 0]
    )


def test_a_cut_leaves_sft_some_prompt_and_a_pair_that_it_makes_equal_is_skipped(stage):
    rows = [{"prompt": "abcdefgh", "chosen": "x" + "z" * 30, "rejected": "y" + "z" * 30}, PAIRS[0]]
    config = merge(stage, {"data": {"train": rows, "max_tokens": 16, "held_out": 0, "overlong": "cut"}})
    sft = SFT(config)
    assert sft.loss.encode(sft.train_rows[0]).pairs == [(ids("efgh"), ids("x" + "z" * 11))]
    RewardTrainer(config).train()
    assert runs.lines("run/metrics.jsonl")[-1]["data/skipped"] == 1
    with pytest.raises(InputError, match="another stage"):
        DPO(config, resume=True).train()


def test_a_reward_model_starts_from_a_labelled_classifier_or_goes_on_from_an_added_head(stage):
    labelled = tiny.classifier("gpt2", num_labels=3, problem_type="single_label_classification", pad_token_id=-1)
    file, head = f"{tiny.save(tiny.lm('llama'), 'headed')}/model.safetensors", torch.randn(1, 32)
    save_file({**runs.weights("headed"), "value_head.weight": head}, file, {"format": "pt"})
    for base in (tiny.save(labelled, "labelled"), "headed"):
        changes = {"model": {"base": base}, "data": {"train": PAIRS[:4]}, "learn": {"learning_rate": 0}}
        folder = RewardTrainer(merge(stage, changes), exp_name=f"from_{base}").train().folder
        loaded = transformers.AutoModelForSequenceClassification.from_pretrained(folder / "model")
        runs.assert_identical(loaded.score.weight.data, head if base == "headed" else 0 * head)
