"""Print the table of computed memory in docs/reference/measurements.md. It needs no download and no GPU."""

from __future__ import annotations

import torch
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM

from ding_rlhf.distributed import Sharding
from ding_rlhf.preflight.memory import Job, Shape, estimate

FIELDS = (
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "vocab_size",
)
MODELS = {  # the shapes of Qwen2.5-1.5B, Llama-3.1-8B and Llama-3.1-70B
    "1.5B": (1536, 8960, 28, 12, 2, 151936),
    "8B": (4096, 14336, 32, 32, 8, 128256),
    "70B": (8192, 28672, 80, 64, 8, 128256),
}
STAGES = {
    "DDP": Sharding(),
    "ZeRO-2": Sharding(2),
    "ZeRO-3": Sharding(3),
    "ZeRO-3, offloaded": Sharding(3, offload_optimizer=True, offload_parameters=True),
}
TOKENS_PER_RANK = 32_768


def main() -> None:
    print(f"| Model | GPUs | {' | '.join(STAGES)} | Its host memory | Checkpoint |\n{'|---' * (len(STAGES) + 4)}|")
    for name, sizes in MODELS.items():
        config = AutoConfig.for_model(
            "llama", tie_word_embeddings=name == "1.5B", **dict(zip(FIELDS, sizes, strict=True))
        )
        with torch.device("meta"):
            actor, body = (Shape.of(auto.from_config(config)) for auto in (AutoModelForCausalLM, AutoModel))
        for ranks in (1, 8, 64):
            job = Job((actor, body), (actor, body), torch.bfloat16, 8192, True, TOKENS_PER_RANK * ranks)
            needs = [estimate(job, sharding, ranks, torch.device("cuda")) for sharding in STAGES.values()]
            cells = [*(need.device for need in needs), needs[-1].host, needs[-1].checkpoint]
            print(f"| {name} | {ranks} | {' | '.join(f'{cell / 2**30:.0f}' for cell in cells)} |")


if __name__ == "__main__":
    main()
