"""What scripts rely on in the `outboard` command: its flags, variables, exit statuses, JSON, metrics and routes."""

import json
import re
import runpy
import shlex
import sys
import urllib.request

import pytest
from c_facts import ROOT
from cli_rig import OTHER_KEY, wait_until
from launchers import reserve_port

SET_BY_OUTBOARD = re.compile(r"OUTBOARD_(JOB|ONE_JOB|TRACE_SPOOL|LIFELINE|PLACES|TEST_\w*)")
JSON_TYPES = {str: "text", int: "number", float: "number", bool: "boolean", type(None): "null"}


def in_sources(pattern):
    sources = [*(ROOT / "src").rglob("*.[ch]"), *(ROOT / "python").rglob("*.py")]
    return {found for source in sources for found in re.findall(pattern, source.read_text())}


@pytest.fixture(scope="module")
def commands(build_dir):
    return list(runpy.run_path(ROOT / "packaging/manual.py")["read_commands"]([build_dir / "bin/outboard"]))


def test_the_flags_are_as_pinned(commands, hold):
    facts = {f"port {port}": port for port in in_sources(r"\b(?:DEFAULT|METRICS)_PORT = (\d+)")}
    for command in commands:
        words = ("outboard", *command.words)
        facts[" ".join(words)] = words[-1]
        facts |= {" ".join((*words, flag)) + (" VALUE" if value else ""): flag for flag, value, _ in command.options}
    hold("flags", facts)


def test_the_variables_that_have_no_flag_are_as_pinned(commands, hold):
    of_flags = {"OUTBOARD" + flag[1:].upper().replace("-", "_") for each in commands for flag, _, _ in each.options}
    names = in_sources(r'"((?:OUTBOARD|LUPINE|SCUDA|XDG)_[A-Z0-9_]+)"') - of_flags
    hold("variables", {name: name for name in names if not SET_BY_OUTBOARD.fullmatch(name)})


def outline(value, path, member=""):
    """The type at each place in a JSON value, and the member that it is in."""
    if isinstance(value, list):
        for each in value:
            yield from outline(each, f"{path}[]", member)
    elif isinstance(value, dict):
        for key, each in value.items():
            is_map = member.endswith("_by_function")
            yield from outline(each, f"{path}.{'FUNCTION' if is_map else key}", member if is_map else key)
    else:
        yield f"{path}: {JSON_TYPES[type(value)]}", member


def test_the_json_is_as_pinned(lab, hold):
    lab.add_key("ada", "--memory", "4GiB", "--sessions", "2", "--gpus", "0", "--expires", "2999-01-01")
    lab.add_key("bob")
    lab.open("--store-dir", lab.home / "store", "--log-format", "json")
    lab.puppet("ada")("alloc(MIB)")
    (lab.home / "bytes").write_bytes(b"1234")
    outputs = {}
    for name, *operands in [
        ["status"],
        ["key list"],
        ["doctor", "--python", sys.executable],
        ["store put", "x", "bytes", "--dtype", "uint8"],
        ["store ls"],
        ["store get", "x", "copy"],
        ["store export", "x.safetensors"],
        ["store import", "x.safetensors"],
        ["store snapshot"],
        ["store rm", "x"],
    ]:
        outputs[f"{name} --json"] = json.loads(lab.cli(*name.split(), *operands, "--json").stdout)
    mover = [lab.build_dir / "tests/content/mover", "module:1:8192", "pause"]
    program = lab.start(lab.outboard, "run", "--report", "report", *mover, env={"OUTBOARD_TEST_LINK_RATE": "1000000"})
    outputs["cache --json"] = wait_until(lambda: (it := json.loads(lab.cli("cache", "--json").stdout))["bytes"] and it)
    assert program.communicate("\n")[0] == "paused\nok\n"
    outputs["run --report"] = json.loads((lab.home / "report").read_text())
    outputs["serve --log-format json"] = [json.loads(line) for line in lab.server.log.read_text().splitlines()]

    facts = [fact for name, output in outputs.items() for fact in outline(output, f"{name} ")]
    events = in_sources(r'ob_log_with\([^;]*?(?:\.event = |about\(\w+, )"(\w+)"')
    facts += [(f"serve --log-format json has the event {event}", event) for event in events]
    checks = {each["check"] for each in outputs["doctor --json"]["checks"]}
    facts += [(f"doctor --json has the check {check}", check.split("-")[0]) for check in checks]
    hold("json", facts)


def test_the_metrics_and_routes_are_as_pinned(lab, hold):
    lab.add_key("ada", "--memory", "4GiB")
    with reserve_port() as reservation:
        address = f"127.0.0.1:{reservation.getsockname()[1]}"
        lab.open("--metrics", address).wait_until_idle()
    facts, pages = [], {}
    for route in in_sources(r'evhttp_set_cb\(\w+, "(.*?)"'):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{route}") as answer:
            facts.append((f"GET {route}: {answer.status}", route.strip("/")))
            pages[route] = answer.read().decode()
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", pages["/metrics"], re.MULTILINE):
        labels = re.search(rf"^{name}(\{{.*\}})? ", pages["/metrics"], re.MULTILINE)[1] or ""
        facts.append((f"{name}{re.sub(r'=.*?(?=[,}])', '', labels)}: {kind}", name.removeprefix("outboard_")))
    hold("metrics", facts)


def test_the_exit_statuses_are_as_documented(lab):
    server = lab.open()
    with reserve_port() as closed:
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        (lab.home / "other.key").write_text(OTHER_KEY)
        (lab.home / "text").write_text("not a key, nor a program")
        statuses = {
            "serve --lisen": 2,
            "run sh -c 'exit 7'": 7,
            "run ./missing": 127,
            "run ./text": 126,
            "run --key-file text true": 2,
            "run --key-file other.key true": 1,
            f"run --server {nobody} true": 1,
            "run nvidia-smi -pm 1": 2,
            f"doctor --server {nobody}": 1,
            "store get missing file": 1,
            "store put": 2,
        }
        assert {command: lab.cli(*shlex.split(command)).returncode for command in statuses} == statuses
    server.process.terminate()
    assert server.process.wait() == 0
