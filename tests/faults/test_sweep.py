"""Each call that the scenarios make to the C library fails in turn.
docs/internals/stress-tests.md has the method and the variables."""

import os
import random
import re
import shutil
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest
from board import Mode, Resource, Symbols
from scenarios import RESTARTED, SAVING, SCENARIOS, StoreScenario
from trial import NO_FAULT, Fault, Trial

SHARE = float(os.environ.get("FAULT_SHARE", "0.01"))
SEED = os.environ.get("FAULT_SEED", "1")
ONLY = re.compile(os.environ.get("FAULT_ONLY", ""))
AT_ONCE = int(os.environ.get("FAULT_JOBS", "2"))
# OpenSSL's set-up does not survive a failed allocation, so a check for room comes first. That fails instead.
OPENSSL_SETS_UP = re.compile(r"(alloc|memalign|specific) < \(library\) < (?!ob_tls_(un)?seal)\w+@(crypto|tls)\.c")
ONE_CLIENT = StoreScenario("one-client", "open get")


def chance(name):
    """Ignores line numbers, so that an edit elsewhere does not change the choice."""
    return random.Random(SEED + re.sub(r":\d+", "", name))


class Sweep:
    def __init__(self, build_dir, folder):
        self.build_dir, self.folder, self.symbols = build_dir, folder, Symbols(build_dir)
        self.usual_descriptors, self.sites = {}, {}

    def trial(self, name, scenario, fault):
        usual = self.usual_descriptors.get(scenario.name)
        return Trial(self.symbols, self.build_dir, self.folder / name, scenario, fault, usual)

    def take_census(self):
        for scenario in SCENARIOS:
            trial = self.trial(scenario.name, scenario, NO_FAULT)
            violation = trial.run()
            assert not violation, f"{scenario.name}, with no fault: {violation}\n{trial.stage.transcript()}"
            self.usual_descriptors[scenario.name] = trial.usual_descriptors
            for site in trial.board.sites():
                self.sites.setdefault(site, scenario)
            if scenario is SAVING:
                RESTARTED.files = trial.stage.home / "store"
        self.symbols.learn(self.sites)

    def cases(self):
        """Yields a title, a scenario and a fault."""
        for site, scenario in sorted(self.sites.items(), key=lambda item: item[0]):
            name = self.symbols.name(site)
            if OPENSSL_SETS_UP.search(name):
                continue
            later = chance(name).randint(min(2, site.hits), min(site.hits, 1 + site.hits // 2))
            faults = [Fault(Mode.ONCE, site, 1), Fault(Mode.KILL, site, later)]
            if site.needed != Resource.NOTHING:
                faults.append(Fault(Mode.LASTING, site, later))
            elif later > 1:
                faults.append(Fault(Mode.ONCE, site, later))
            for fault in faults:
                title = f"{scenario.name}, {fault.mode.name.lower()} {'later' if fault.hit > 1 else 'first'}, {name}"
                if ONLY.search(title) and (ONLY.pattern or chance(title).random() < SHARE):
                    yield title, scenario, fault

    def try_case(self, number, case):
        title, scenario, fault = case
        trial = self.trial(str(number), scenario, fault)
        if violation := trial.run():
            print(f"\n=== {title} (call {fault.hit})\nNOT SO: {violation}\n{trial.stage.transcript()}", flush=True)
            return "violated"
        shutil.rmtree(trial.stage.folder, ignore_errors=True)
        return "not reached" if not trial.board.struck else "clear error" if trial.has_failed else "unnoticed"


@pytest.mark.timeout(0)
def test_the_store_outlives_a_shortage_that_starts_within_its_first_handshake(plain_build, on_gpu, tmp_path_factory):
    """Its other threads load tensors meanwhile, so the check for room protects nothing there."""
    if on_gpu:
        pytest.skip("the sweep is for the test driver")
    sweep = Sweep(plain_build, tmp_path_factory.mktemp("f"))
    census = sweep.trial("census", ONE_CLIENT, NO_FAULT)
    assert not census.run()
    names = {site: sweep.symbols.name(site) for site in census.board.sites() if site.role == "store"}
    in_handshake = [site for site, name in names.items() if OPENSSL_SETS_UP.search(name) and "@wire.c" in name]
    busiest = sorted(in_handshake, key=lambda site: site.hits)[-5:]
    cases = [(names[site], ONE_CLIENT, Fault(Mode.LASTING, site, 1 + site.hits // 2)) for site in busiest]
    assert list(map(sweep.try_case, range(len(cases)), cases)) == ["clear error"] * 5


@pytest.mark.timeout(0)  # every wait has its own limit
def test_each_fault_ends_in_a_clear_error_or_a_recovery(build_dir, on_gpu, tmp_path_factory, request):
    if on_gpu:
        pytest.skip("the sweep is for the test driver")
    if not ONLY.pattern and "FAULT_SHARE" not in os.environ:
        request.getfixturevalue("plain_build")
    started = time.monotonic()
    sweep = Sweep(build_dir, tmp_path_factory.mktemp("f"))  # short, for a socket's path
    sweep.take_census()
    roles = Counter(site.role for site in sweep.sites)
    assert roles.keys() >= {"serve", "probe", "worker", "store", "run", "client"}
    cases = list(sweep.cases())
    print(f"\n{len(sweep.sites)} sites {dict(roles)}; {len(cases)} faults", flush=True)
    with ThreadPoolExecutor(AT_ONCE) as pool:
        outcomes = Counter(pool.map(sweep.try_case, range(len(cases)), cases))
    print(f"\n{dict(outcomes)} in {time.monotonic() - started:.0f} s")
    assert not outcomes["violated"]
    assert outcomes["not reached"] < len(cases) / 2
