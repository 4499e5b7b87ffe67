"""What the annotations say that a call costs, and so the table of functions, is what the client counts."""

from collections import defaultdict
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]

# Of the round trips of each call in turn, and of whether the repeated ones sent a message.
CLAIMS = {
    "local": lambda trips, sent: not any(trips) and not any(sent),
    "posted": lambda trips, sent: not any(trips) and all(sent),
    "cached": lambda trips, sent: not any(trips[1:]) and sent and not any(sent),
    "learned": lambda trips, sent: trips[0] > 0 and trips[1:] and not any(trips[1:]) and all(sent),
    "blocking": lambda trips, sent: trips[0] > 0 and trips[1:] == [0] and not any(sent),
    "varies": lambda trips, sent: any(trips) and not all(trips),
    "waited": lambda trips, sent: all(trips),
}


@pytest.mark.whole_gpu  # What is held ahead depends on how full it is.
def test_a_sample_of_calls_cost_what_is_claimed(remote, contract, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "api")
    from generator import cuda_annotations

    done = remote.run(contract, "a_sample_of_calls")
    assert done.returncode == 0, done.stderr
    counted = defaultdict(lambda: ([], []))
    for name, trips, sent in map(str.split, done.stdout.splitlines()[:-1]):
        counted[name][0].append(int(trips))
        counted[name][1].extend([] if sent == "-" else [sent == "1"])
    notes = cuda_annotations.read(ROOT)
    costs = {name: notes[name].kind for name in counted}
    assert {name: (cost, *counted[name]) for name, cost in costs.items() if not CLAIMS[cost](*counted[name])} == {}
    assert set(costs.values()) == set(CLAIMS) and len(costs) >= 60
