import importlib.util
import json
import re
from pathlib import Path

import pytest

from ding_rlhf import InputError
from ding_rlhf.bonus import PPOF
from ding_rlhf.distributed import Sharding

CONFIGS = Path(__file__).parents[2] / "configs"
FOR_TRANSFORMERS = {
    "bf16": {"enabled": "auto"},
    "fp16": {"enabled": "auto"},
    "optimizer": {"type": "AdamW", "params": {"lr": "auto", "betas": "auto"}},
    "scheduler": {"type": "WarmupLR", "params": {"warmup_num_steps": "auto"}},
    "zero_optimization": {
        "stage": 3,
        "reduce_bucket_size": "auto",
        "overlap_comm": False,
        "offload_param": {"device": "cpu"},
    },
    "gradient_accumulation_steps": "auto",
    "gradient_clipping": 1.0,
}


def with_file(config, settings, **section):
    Path("ds.json").write_text(json.dumps(settings))
    return PPOF(cfg={**config, "distributed": {"deepspeed_config": "ds.json", **section}})


def test_a_file_written_for_transformers_gives_the_stage_and_keeps_its_other_settings(config):
    rest = {"zero_optimization": {"overlap_comm": False, "offload_param": {"device": "cpu"}}}
    assert with_file(config, FOR_TRANSFORMERS)._sharding == Sharding(3, False, True, "offload", rest)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"zero_optimization": {"stage": 3}}, "ds.json gives distributed.zero_stage as 3, but the config gives 2"),
        ({"bf16": {"enabled": True}}, "precision as bf16, but the config gives fp32"),
        ({"fp16": {"enabled": True}}, "enables fp16"),
        ({"gradient_clipping": 5}, "learn.grad_norm as 5"),
        ({"train_batch_size": 64}, "learn.batch_size as 64, but the config gives 8"),
        ({"gradient_accumulation_steps": 4}, "model.token_budget"),
        ({"optimizer": {"type": "Lamb"}}, "only AdamW"),
        ({"optimizer": {"params": {"lr": 0.1}}}, "learn.learning_rate as 0.1"),
        ({"scheduler": {"params": {"warmup_num_steps": 5}}}, "learn.lr_schedule"),
        ({"zero_optimization": {"offload_optimizer": {"device": "nvme"}}}, "offloads to nvme"),
        ({"zero_optimization": {"offload_param": {"device": "cpu"}}}, "needs zero_stage 3"),
        ({"bf16": {"enabled": "true"}}, "must be true, false"),
        ({"zero_optimization": {"round_robin_gradients": True}}, "round_robin_gradients"),
        ({"bf16": True}, "'bf16' must be an object"),
    ],
)
def test_a_file_that_contradicts_the_config_is_refused_by_name(change, message, config):
    with pytest.raises(InputError, match=re.escape(message)):
        with_file(config, change, zero_stage=2)


def test_no_backend_is_swapped_silently(config, monkeypatch):
    with pytest.raises(InputError, match="no ZeRO stage"):
        with_file(config, {"zero_optimization": {"stage": 0}})
    find = importlib.util.find_spec
    monkeypatch.setattr(
        importlib.util, "find_spec", lambda name, *rest: None if name == "deepspeed" else find(name, *rest)
    )
    with pytest.raises(InputError, match=r"pip install 'deepspeed"):
        PPOF(cfg={**config, "distributed": {"zero_stage": 1}}).train()
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(InputError, match="FSDP"):
        PPOF(cfg=config)


@pytest.mark.parametrize("file", sorted((CONFIGS / "deepspeed").glob("*.json")), ids=lambda file: file.stem)
def test_each_ready_file_is_what_its_name_says(file, config):
    sharding = PPOF(cfg={**config, "distributed": {"deepspeed_config": file}})._sharding
    assert (sharding.zero_stage, sharding.offload_optimizer) == (int(file.stem[4]), "offload" in file.stem)


def test_only_accelerates_own_variables_are_read_as_its_flags(config, monkeypatch):
    launcher = {"ACCELERATE_USE_DEEPSPEED": "true", "ACCELERATE_DEEPSPEED_ZERO_STAGE": "2"}
    of_a_script = {"ZERO_STAGE": "3", "CONFIG_FILE": "train.yaml", "OFFLOAD_PARAM_DEVICE": "nvme"}
    for name, value in (launcher | of_a_script).items():
        monkeypatch.setenv(name, value)
    assert PPOF(cfg=config)._sharding.zero_stage == 2


def test_an_unknown_place_for_frozen_models_is_refused():
    with pytest.raises(InputError, match=r"frozen must be .* but is 'hole'"):
        Sharding(frozen="hole")
