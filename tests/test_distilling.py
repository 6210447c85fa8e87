"""Latent variable distillation, with teachers that know the true hidden states."""

import math

import numpy as np
import pandas as pd
import pytest
import torch
from torch.testing import assert_close

from neurosym import pc

CYCLE = pc.HiddenMarkovModel(
    [0.7, 0.2, 0.1],
    [[0.1, 0.8, 0.1], [0.1, 0.1, 0.8], [0.8, 0.1, 0.1]],
    [[0.6, 0.2, 0.1, 0.1], [0.1, 0.6, 0.2, 0.1], [0.1, 0.1, 0.2, 0.6]],
    list("abcd"),
)


def telling(states, count):
    """Embeddings that give the states away."""
    return torch.eye(count)[states] + 0.02 * torch.randn(*states.shape, count)


def chain_rows(rows, length):
    states = CYCLE.posterior(torch.full((rows, length), -1)).sample().long()
    return torch.distributions.Categorical(CYCLE.emissions[states]).sample(), telling(states, 3)


def two_causes(rows):
    """Three noisy copies of each of two hidden variables, which mostly differ by one."""
    first = torch.randint(3, (rows,))
    causes = torch.stack([first, (first + (torch.rand(rows) < 0.9)) % 3], 1)
    copies = causes.repeat_interleave(3, 1)
    return copies.where(torch.rand(rows, 6) < 0.8, torch.randint(3, (rows, 6))).float(), causes


def true_score(data):
    of_causes = torch.tensor([[0.1, 0.9, 0], [0, 0.1, 0.9], [0.9, 0, 0.1]]) / 3
    given_cause = (0.8 * torch.eye(3) + 0.2 / 3)[data.long()]
    first, second = given_cause[:, :3].prod(1), given_cause[:, 3:].prod(1)
    return ((first @ of_causes) * second).sum(1).log().mean().item()


def test_the_start_of_a_chain_is_the_model_that_made_the_data():
    tokens, embeddings = chain_rows(3000, 6)
    first = pc.hmm(tokens, 3, tokens=CYCLE.tokens, epochs=0)
    before = first.emissions.clone()
    model = pc.distill(first, tokens, embeddings, epochs=0)
    order = model.emissions.argmax(1).argsort()
    assert_close(model.start[order], CYCLE.start, atol=0.06, rtol=0)
    assert_close(model.transitions[order][:, order], CYCLE.transitions, atol=0.06, rtol=0)
    assert_close(model.emissions[order], CYCLE.emissions, atol=0.06, rtol=0)
    assert torch.equal(first.emissions, before)
    fitted = pc.distill(first, tokens, embeddings, epochs=5)
    assert fitted.log_prob(tokens).mean() > max(
        model.log_prob(tokens).mean(), CYCLE.log_prob(tokens).mean() - 0.01
    )


def test_padded_and_listed_sequences_give_the_same_model():
    tokens, embeddings = chain_rows(60, 5)
    tokens[::3, 1] = -1
    is_there = torch.rand(tokens.shape) < 0.7
    is_there[0] = False
    padded = tokens.masked_fill(~is_there, -100)
    vectors = [own[kept].numpy() for own, kept in zip(embeddings, is_there, strict=True)]
    first = pc.hmm(padded, 3, tokens=CYCLE.tokens, epochs=0)
    from_lists = pc.distill(first, CYCLE.words(padded), vectors, epochs=0)
    from_tensors = pc.distill(first, padded, embeddings.masked_fill(~is_there[..., None], math.nan), epochs=0)
    assert_close(from_lists.state_dict(), from_tensors.state_dict())


@pytest.mark.parametrize("structure", ["hclt", "poon_domingos"])
def test_the_start_of_a_circuit_is_near_the_true_likelihood(structure):
    (data, causes), (held_out, _) = two_causes(4000), two_causes(2000)
    data[torch.rand(data.shape) < 0.1] = math.nan
    first = pc.hclt(data, 3) if structure == "hclt" else pc.poon_domingos(data, (2, 3), 3, patch=1)
    model = pc.distill(first, data, telling(causes, 3), parts=[[0, 0, 0], [1, 1, 1]], epochs=0)
    slack = 0.1 if structure == "hclt" else 0.5  # Most cuts of the image part the copies of a cause.
    assert pc.log_likelihood(model, held_out) > true_score(held_out) - slack
    assert pc.log_likelihood(model, held_out) > pc.log_likelihood(first, held_out) + 0.1
    by_variable = pc.distill(first, data, telling(causes.repeat_interleave(3, 1), 3), held_out, epochs=3)
    assert pc.log_likelihood(by_variable, held_out) > true_score(held_out) - slack


def test_tables_meet_by_name_and_may_have_real_columns():
    kinds = torch.randint(2, (600,))
    sizes = (10 * kinds + torch.randn(600)).numpy()
    table = pd.DataFrame(
        {"size": sizes, "kind": np.array(["small", "large"])[kinds], "coin": torch.rand(600) < 0.5}
    )
    embeddings = telling(torch.stack([kinds, torch.tensor(table.coin.to_numpy()).long()], 1), 2)
    first, parts = pc.hclt(table, 2, seed=0), {"coin": 1, "kind": 0, "size": 0}
    model = pc.distill(first, table, embeddings, parts=parts, epochs=0)
    assert model.marginals({"size": 10.0})["kind"][model.states["kind"].index("large")] > 0.8
    reordered = pc.distill(
        first, table[["coin", "size", "kind"]], embeddings, parts=pd.Series(parts), epochs=0
    )
    assert torch.equal(model.logits, reordered.logits)


def test_fewer_distinct_embeddings_than_latents_still_give_a_model():
    data, _ = two_causes(5)
    model = pc.distill(pc.hclt(data, 8, states=3), data, np.zeros((5, 2), int), epochs=2)
    assert model.logits.isfinite().all()


def test_errors_name_the_cause():
    data, causes = two_causes(20)
    tree, embeddings = pc.hclt(data, 3), telling(causes, 3)
    chain, words = pc.hmm([["a", "b"], ["b"]], 2, epochs=0), [["a", "b"], ["b"]]
    for arguments, options, message in [
        ((tree, data, embeddings[:5]), {}, r"shape \(5, 2, 3\), but must be \(20, width\)"),
        ((tree, data, embeddings), {}, "2 parts for 6 variables"),
        ((tree, data, embeddings), {"parts": [0, 0, 0, 1, 1, 2]}, "a part from 0 to 1"),
        ((tree, data, embeddings), {"parts": {tree.names[0]: 0}}, "lacks 5 variables"),
        ((tree, data, embeddings[:, 0] * math.nan), {}, "NaN"),
        ((chain, words, torch.zeros(2, 2, 4)), {}, r"sequence 1 has 1 tokens, but .* \(2, 4\)"),
        ((chain, words, torch.zeros(3, 2, 4)), {}, "2 sequences, but embeddings of 3"),
        ((chain, words, []), {"parts": [0]}, "no parts"),
    ]:
        with pytest.raises(ValueError, match=message):
            pc.distill(*arguments, **options)
    with pytest.raises(TypeError, match=r"pc\.hclt"):
        pc.distill(pc.chow_liu(data), data, embeddings)
