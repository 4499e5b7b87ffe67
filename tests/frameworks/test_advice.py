"""`--stats` names the lines behind a stock Trainer's waits, and its advice removes most of them."""

import ast
import importlib.util
import re
import sys
from pathlib import Path

import pytest
from launchers import clean_environment, run_to_end

pytestmark = pytest.mark.gpu
SCRIPT = Path(__file__).parent / "scripts/advised_trainer.py"
STEPS = 30
ARGUMENT = re.compile(r"TrainingArguments (\w+)=(\{.*?\}|\"\w+\"|\w+)(?: in place of (\w+)=True)?")


def train(remote, changes):
    """Gives the round trips a step, and the places that waited in every step."""
    command = remote.command(*remote.foreign(sys.executable, SCRIPT, repr(changes)))
    done = run_to_end(command, clean_environment() | {"OUTBOARD_STATS": "1"})
    print(f"--- with {changes}\n{done.stderr}ms a step, loss, round trips a step: {done.stdout.splitlines()[-1:]}")
    assert done.returncode == 0
    return float(done.stdout.split()[-1]), [each for each in remote.report["places"] if each["round_trips"] >= STEPS]


@pytest.mark.timeout(200)
def test_the_advice_removes_half_of_a_trainers_waits(remote):
    if importlib.util.find_spec("peft") is None:
        pytest.skip("peft is not installed")
    before, places = train(remote, {})
    in_trainer = [each for each in places if each["library"] and ".train()" in (each["own"] or {}).get("source", "")]
    assert sum(each["round_trips"] for each in in_trainer) >= 0.8 * before * STEPS

    changes = {}
    for name, value, replaced in ARGUMENT.findall(" ".join(each["advice"] or "" for each in places)):
        changes |= {name: ast.literal_eval(value)} | ({replaced: False} if replaced else {})
    after, _ = train(remote, changes)
    assert after <= before / 2
