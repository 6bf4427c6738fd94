import pytest
import torch
from transformers import TopKLogitsWarper, TopPLogitsWarper

from ding_rlhf.generation import SamplingParams
from ding_rlhf.generation.local.token_sampler import BLOCK, TokenSampler, gumbel_noise
from ding_rlhf.generation.sequence import SequenceState, StopConditions

DRAWS = 6000


@pytest.mark.parametrize("vocab", [7, 2 * BLOCK, 2 * BLOCK + 30])
@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.6}, {"top_k": 5}, {"top_p": 0.7}, {"top_k": 6, "top_p": 0.8}]
)
def test_frequencies_match_the_softmax_and_log_probs_are_untruncated(vocab, options):
    params = SamplingParams(**options)
    logits = torch.randn(1, vocab, generator=torch.Generator().manual_seed(vocab)) * 2
    shaped = TopKLogitsWarper(params.top_k or vocab)(None, logits / params.temperature)
    expected = TopPLogitsWarper(params.top_p)(None, shaped).softmax(1)[0] * DRAWS
    sequences = [SequenceState([0], key, StopConditions(1)) for key in range(DRAWS)]
    tokens, log_probs, *_ = TokenSampler(sequences, params, torch.device("cpu"))(logits.expand(DRAWS, -1))
    counts = tokens.bincount(minlength=vocab)
    assert not counts[expected == 0].any()
    common = expected > 5
    chi_squared, freedom = ((counts - expected)[common] ** 2 / expected[common]).sum(), int(common.sum())
    assert chi_squared < freedom + 4 * (2 * freedom) ** 0.5
    torch.testing.assert_close(log_probs, (logits[0] / params.temperature).log_softmax(0)[tokens])


def test_noise_is_gumbel_and_unrelated_between_neighbouring_keys_positions_and_candidates():
    keys, positions = torch.arange(4000), torch.zeros(4000, dtype=torch.int64)
    noise, later = gumbel_noise(keys, positions, 8), gumbel_noise(keys, positions + 1, 8)
    assert (noise.mean().item(), noise.var().item()) == pytest.approx((0.5772, 1.645), abs=0.04)
    columns = torch.cat([noise[1:], noise[:-1], later[1:]], dim=1).T
    assert (columns.corrcoef() - torch.eye(24)).abs().max() < 0.07
