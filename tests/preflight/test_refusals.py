"""A run that cannot fit, or whose model settings would do nothing, is refused before any weights load."""

from pathlib import Path

import peft
import pytest
import transformers

import runs
import tiny
from ding_rlhf import InputError
from ding_rlhf.bonus import PPOF
from ding_rlhf.config.layers import merge

QUICK = {"eval": {"freq": 0}, "checkpoint": {"freq": 0}}


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
@pytest.mark.parametrize("key", ["collect.n_prompts", "collect.answers_per_question", "eval.n_samples"])
def test_a_batch_that_cannot_fit_is_refused_with_the_sum_and_the_key(key, dry_run, config, no_weights):
    result = runs.train_command(config, f"{key}=1000000000", *dry_run)
    assert result.exit_code == 2
    assert f"{key} (1,000,000,000)" in result.output
    assert "GiB, and this machine has" in result.output
    assert not Path("run").exists()


def test_a_batch_is_no_larger_than_the_epochs_allow(config):
    result = PPOF(cfg=merge(config, {**QUICK, "max_epochs": 1, "collect": {"n_prompts": 10**9}})).train()
    assert result.metrics[-1]["data/rows"] == len(tiny.ROWS)
    assert result.evaluation is None


def test_a_model_that_cannot_fit_is_refused_but_can_be_planned_for(config, no_weights):
    tiny.config("llama", hidden_size=2**16, intermediate_size=2**20, num_hidden_layers=4).save_pretrained("huge")
    tiny.tokenizer().save_pretrained("huge")
    result = runs.train_command(config, "model.actor=./huge")
    assert result.exit_code == 2
    assert all(words in result.output for words in ("GiB (weights) + ", "GiB (optimizer)", "model.lora=true"))
    assert runs.train_command(config, "model.actor=./huge", "--dry-run").exit_code == 2
    assert runs.train_command(config, "model.actor=./huge", "--dry-run", "--nproc=64").exit_code == 0


@pytest.mark.parametrize("dry_run", [[], ["--dry-run"]])
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        (["chat_template={{ messages }}"], "chat_template would have no effect"),
        (
            ["system_prompt=hi", "chat_template_kwargs={enable_thinking: false}"],
            "kwargs.enable_thinking would have no effect",
        ),
        (["model.lora.target_modules=[c_attn, c_prj]"], "no 'c_prj'. Did you mean 'c_proj'"),
        (["model.lora.target_modules=[wte]"], "LoRA is supported on linear layers"),
    ],
)
def test_template_and_lora_settings_that_cannot_act_are_refused_before_any_weights_load(
    settings, cause, dry_run, config, no_weights
):
    result = runs.train_command(config, *settings, *dry_run)
    assert (result.exit_code, cause in result.output) == (2, True), result.output


def test_a_rank_that_the_starting_adapter_overrules_is_refused(config, models):
    base = transformers.AutoModelForCausalLM.from_pretrained(models["llama"])
    peft.get_peft_model(base, peft.LoraConfig(r=2, target_modules=["v_proj"])).save_pretrained("adapter")
    config = merge(config, {"model": {"actor": "./adapter"}})
    PPOF(cfg=merge(config, {"model": {"lora": {"rank": 2}}})).check()
    with pytest.raises(InputError, match=r"model\.lora\.rank would have no effect"):
        PPOF(cfg=merge(config, {"model": {"lora": {"rank": 8}}})).check()
