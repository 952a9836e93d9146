import random

import pytest

from tests.support.engines import Fleet


@pytest.mark.parametrize("ranks", [1, 2])
def test_real_agents_predict_what_simulated_engines_find_cached(processes, ranks):
    chance = random.Random(0)
    with Fleet(processes, 1, ranks=ranks, blocks=40, adapters=("french",)) as fleet:
        predicted, found = [], []
        for _ in range(60):
            # No prompt of exactly one block: its copy cannot be told from a re-announcement.
            tokens = [chance.randrange(2)] * chance.choice([32, 64, 100, 200])
            salt, lora = chance.choice([None, "tenant"]), chance.choice([None, "french"])
            fleet.settle()
            overlaps = fleet.client.overlap(fleet.model, tokens, salt=salt, lora=lora)
            node = chance.choice(sorted(overlaps))
            rank = overlaps[node].dp_rank or 0
            predicted.append(overlaps[node].cached_tokens)
            found.append(fleet.engine_of(node).prefill(tokens, rank, cache_salt=salt, model=lora))
    assert len(overlaps) == ranks
    assert predicted == found
    assert any(found)
