"""What scripts rely on in the `outboard` command: its flags, variables, exit statuses, JSON, metrics and routes."""

import json
import re
import runpy
import sys
import urllib.request

import pytest
from c_facts import ROOT
from cli_rig import OTHER_KEY, wait_until
from launchers import reserve_port

INTERNAL_VARIABLES = re.compile(r"OUTBOARD_(TEST_\w+|JOB|ONE_JOB|TRACE_SPOOL|LIFELINE)")
JSON_TYPES = {str: "text", int: "number", float: "number", bool: "boolean", type(None): "null"}


def in_sources(pattern):
    sources = [*(ROOT / "src").rglob("*.[ch]"), *(ROOT / "python").rglob("*.py")]
    return {found for source in sources for found in re.findall(pattern, source.read_text())}


@pytest.fixture(scope="module")
def commands(build_dir):
    return list(runpy.run_path(ROOT / "packaging/manual.py")["read_commands"]([build_dir / "bin/outboard"]))


def test_the_flags_are_as_pinned(commands, hold):
    facts = []
    for command in commands:
        name = " ".join(("outboard", *command.words))
        facts += [name, *(f"{name} {flag}{' VALUE' if value else ''}" for flag, value, _ in command.options)]
    hold("flags", facts + [f"port {port}" for port in in_sources(r"\b(?:DEFAULT|METRICS)_PORT = (\d+)")])


def test_the_variables_are_as_pinned(commands, lab, hold):
    flags = {flag for command in commands for flag, _, _ in command.options}
    names = {"OUTBOARD" + flag[1:].upper().replace("-", "_") for flag in flags}
    names |= in_sources(r'"((?:OUTBOARD|LUPINE|SCUDA|XDG)_[A-Z0-9_]+)"')
    hold("variables", [name for name in names if not INTERNAL_VARIABLES.fullmatch(name)])
    assert lab.cli("cache", env=dict.fromkeys(names, "")).stderr == ""  # none is taken for a misspelling


def outline(value, path):
    """The type at each place in a JSON value. A doctor's check goes by its name."""
    if isinstance(value, list):
        for each in value:
            yield from outline(each, f"{path}[{each.get('check', '') if isinstance(each, dict) else ''}]")
    elif isinstance(value, dict):
        for key, each in value.items():
            yield from outline(each, f"{path}.{'FUNCTION' if path.endswith('_by_function') else key}")
    else:
        yield f"{path}: {JSON_TYPES[type(value)]}"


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
    facts += [f"serve --log-format json has the event {event}" for event in events]
    facts += [f"doctor --json has the check {check}" for check in in_sources(r'\bob_finding\([^";]*"([a-z-]+)"')]
    hold("json", facts)


def test_every_command_that_prints_json_is_pinned(commands):
    pinned = (ROOT / "tests/compatibility/pinned/json.txt").read_text()
    printing = [" ".join(each.words) for each in commands if any(flag == "--json" for flag, _, _ in each.options)]
    assert printing and [name for name in printing if f"{name} --json " not in pinned] == []


def test_the_metrics_and_routes_are_as_pinned(lab, hold):
    lab.add_key("ada", "--memory", "4GiB")
    with reserve_port() as reservation:
        address = f"127.0.0.1:{reservation.getsockname()[1]}"
        lab.open("--metrics", address).wait_until_idle()
    facts, pages = [], {}
    for route in in_sources(r'evhttp_set_cb\(\w+, "(.*?)"'):
        with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"http://{address}{route}") as answer:
            facts.append(f"GET {route}: {answer.status}, {answer.headers.get_content_type()}")
            pages[route] = answer.read().decode()
    for name, kind in re.findall(r"^# TYPE (\w+) (\w+)$", pages["/metrics"], re.MULTILINE):
        labels = re.search(rf"^{name}(\{{.*\}})? ", pages["/metrics"], re.MULTILINE)[1] or ""
        facts.append(f"{name}{re.sub(r'=.*?(?=[,}])', '', labels)}: {kind}")
    hold("metrics", facts)


def test_the_exit_statuses_are_as_pinned(lab, hold):
    server = lab.open()
    with reserve_port() as closed:
        nobody = f"127.0.0.1:{closed.getsockname()[1]}"
        (lab.home / "other.key").write_text(OTHER_KEY)
        (lab.home / "text").write_text("not a key, nor a program")
        cases = {
            "help": ["--help"],
            "version": ["--version"],
            "no command": [],
            "an unknown command": ["sevre"],
            "an unknown flag": ["serve", "--lisen"],
            "serve on a port in use": ["serve", "--listen", server.address, "--driver", lab.driver],
            "run, the command's own 7": ["run", "sh", "-c", "exit 7"],
            "run, a command that is not found": ["run", "./missing"],
            "run, a command that cannot be executed": ["run", "./text"],
            "run, a malformed key": ["run", "--key-file", "text", "true"],
            "run, a wrong key": ["run", "--key-file", "other.key", "true"],
            "run, no server": ["run", "--server", nobody, "true"],
            "nvidia-smi, a refused argument": ["run", "nvidia-smi", "-pm", "1"],
            "doctor, a failed check": ["doctor", "--server", nobody],
            "status": ["status"],
            "status, no server": ["status", "--server", nobody],
            "kill, no such session": ["kill", "99"],
            "key revoke, no such key": ["key", "revoke", "nobody"],
            "store get, no such tensor": ["store", "get", "missing", "file"],
            "store put, no operands": ["store", "put"],
        }
        facts = [f"{name}: {lab.cli(*arguments).returncode}" for name, arguments in cases.items()]
    server.process.terminate()
    hold("exit-statuses", [*facts, f"serve, after SIGTERM: {server.process.wait()}"])
