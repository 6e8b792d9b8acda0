import pytest
from hypothesis import given
from hypothesis import strategies as st

from tools.lib import local
from tools.lib.jobs import PROCESS_BYTES

GB = 10**9


@pytest.mark.parametrize(
    ("host", "cards", "runs", "replays_on_cards"),
    [(256, [12], 12, 0), (256, [24], 16, 0), (32, [80], 10, 8), (32, [80, 80], 16, 16), (24, [], 2, 0), (1, [], 1, 0)],
)
def test_sixteen_runs_with_replays_of_7_gb(host, cards, runs, replays_on_cards):
    slots = local.slots_for(16, 7 * GB, host * GB, [card * GB for card in cards])
    assert (len(slots), sum(slot.replay_on_card for slot in slots)) == (runs, replays_on_cards)


@given(st.integers(1, 32), st.integers(1, 9), st.integers(12, 300), st.lists(st.integers(4, 140), max_size=4))
def test_no_memory_is_promised_twice(most, replay, host, cards):
    slots = local.slots_for(most, replay * GB, host * GB, [card * GB for card in cards])
    assert sum(PROCESS_BYTES + replay * GB * (not slot.replay_on_card) for slot in slots) <= host * GB
    for card, size in enumerate(cards):
        assert sum(1 + replay * slot.replay_on_card for slot in slots if slot.card == card) <= size
