"""Flag over variable over file."""

import os
import re
from pathlib import Path

import pytest
from cli_rig import assert_one_line

SHOW = ["--", "sh", "-c", 'echo "$OUTBOARD_LANES,$OUTBOARD_TRACK_ALL_HOST_MEMORY"']
CLEAN = "# lab\nlanes = 2\n[run]\nlanes = 3\ntrack-all-host-memory = yes\n[serve]\nlanes = 4\n"


def save(rig, content):
    path = rig.key_file.with_name("settings")
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return path


def shown(rig, *flags, **env):
    result = rig.cli("run", *flags, *SHOW, env=env)
    assert (result.returncode, result.stderr) == (0, "")
    return result.stdout.strip()


def test_a_flag_beats_a_variable_which_beats_a_section_which_beats_the_top(rig, served):
    save(rig, "lanes = 2\n[serve]\nlanes = 4\n")
    assert shown(rig) == "2,"
    save(rig, CLEAN)
    assert shown(rig) == "3,1"
    assert shown(rig, OUTBOARD_LANES="") == "3,1"
    assert shown(rig, OUTBOARD_LANES="5", OUTBOARD_TRACK_ALL_HOST_MEMORY="off") == "5,off"
    assert shown(rig, "--lanes", "6", OUTBOARD_LANES="5") == "6,1"
    assert shown(rig, "--settings", "/dev/null") == shown(rig, OUTBOARD_SETTINGS="/dev/null") == ","


def test_files_as_people_save_them_read_as_clean_ones(rig, served):
    forms = [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n\r\n").encode(),
        CLEAN.replace("\n", "\r"),
        CLEAN.upper().rstrip(),
        ("# \U0001f600\n" + CLEAN).encode("utf-16"),
        ("\ufeff" + CLEAN).encode("utf-16-be"),
        "version = 1\n \t[ Run ] ; mine\n\tlanes\u00a0=\u00a03\u00a0\t# why\n track_all_host_memory \n",
        "export OUTBOARD_LANES='3'\nOUTBOARD_TRACK_ALL_HOST_MEMORY=1\nreport =\n",
        "--lanes 3\n--track-all-host-memory\n",
        "lanes: 3\nlanes: 3\ntrack-all-host-memory: True\n",
    ]
    for form in forms:
        save(rig, form)
        assert shown(rig) == "3,1", form


def test_the_file_can_name_the_server_and_the_key_but_other_variables_for_them_win(rig, served):
    key = rig.key_file.rename(rig.home / "k#é y")
    del rig.environment["OUTBOARD_SERVER"]
    save(rig, f"server = {served.address}\nkey-file = ~/k#é y\n".encode("utf-16"))
    assert shown(rig) == ","
    save(rig, "server = !\nkey-file = missing\n")
    assert shown(rig, LUPINE_SERVER=served.address, OUTBOARD_KEY=key.read_text()) == ","


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_value_reaches_the_program_as_typed(rig, served, encoding):
    odd = "Ada\u2019s \u201cbest\u201d\u00a0run\t\u3000\u200b\U0001f600#1"
    for written, meant in [(f" {odd}\t# why", odd), (f'" {odd} # "', f" {odd} # "), ("'\u201ca'", "\u201ca")]:
        save(rig, f"report ={written}\r\n".encode(encoding))
        shown(rig)
        (rig.home / meant).unlink()


def test_bytes_that_are_not_utf_8_are_kept(rig, served):
    save(rig, b"# caf\xe9\nreport = caf\xe9\n")
    shown(rig)
    assert (rig.home / os.fsdecode(b"caf\xe9")).exists()


@pytest.mark.parametrize("command", ["run", "serve"])
def test_every_flag_is_a_known_variable_and_setting(rig, command):
    names = re.findall(r"^  --([a-z-]+)", rig.cli(command, "--help").stdout, re.MULTILINE)
    assert len(names) > 8
    path = save(rig, "".join(f"{name} =\n" for name in names) + "last-line = 1\n")
    result = rig.cli("run", "--", "true", env={"OUTBOARD_" + name.upper().replace("-", "_"): "" for name in names})
    assert_one_line(result, f"{path}, line {len(names) + 1}: unknown setting last-line", status=2)


def test_every_variable_in_the_sources_is_known(rig):
    root = Path(__file__).parents[2]
    sources = [*(root / "src").rglob("*.[ch]"), *(root / "python").rglob("*.py")]
    names = {name for source in sources for name in re.findall(r'"(OUTBOARD_[A-Z0-9_]+)"', source.read_text())}
    assert "OUTBOARD_DEBUG" in names
    assert rig.cli("cache", env=dict.fromkeys(names, "")).stderr == ""


def test_every_command_has_a_section(rig):
    commands = re.findall(r"^  outboard ([a-z]+) ", rig.cli("--help").stdout, re.MULTILINE)
    assert len(commands) > 8
    save(rig, "".join(f"[{command}]\njson = no\n" for command in commands))
    assert rig.cli("cache").stderr == ""


@pytest.mark.parametrize(
    ("content", "phrase"),
    [
        ("\r\nsevrer = a\r\n", "line 2: unknown setting sevrer; the nearest is server"),
        ("[serve]\nlistne = a\n", "line 2: unknown setting listne; the nearest is listen"),
        ("[run]\nlisten = a\n", "line 2: unknown setting listen for run"),
        ("[sevre]\nlisten = a\n", "unknown section [sevre]; the nearest is [serve]"),
        ("lanes = 99\n", 'line 1: lanes is "99"'),
        ("lanes\n", "line 1: lanes has no value; write lanes = COUNT"),
        ("unencrypted = maybe\n", 'line 1: unencrypted is "maybe"; write yes or no'),
        ("lanes = 1\nLANES = 2\n", "line 2: lanes has another value on line 1"),
        ("version = 2\nwhat!\n", 'reads version 1 of the format, not "2"'),
        ("= 3\n", "line 1: write NAME = VALUE"),
        ("lanes = 1\0\n", "is not text"),
        ("lanes = 1\n".encode("utf-16-le"), "UTF-16 with no byte-order mark; save it as UTF-8"),
        ("lanes = 1\n".encode("utf-16")[:-1], "cannot be read as the UTF-16 that it says it is; save it as UTF-8"),
        ("\nreport = \u201ca\u201d\n", 'line 2: the value starts with a curly quote; use "'),
        pytest.param("#" * 65537, "larger than 64 KiB", id="large"),
        pytest.param("lanes = 1\n" * 513, "more than 512 settings", id="many"),
    ],
)
def test_a_mistake_in_the_file_is_named_with_its_line(rig, content, phrase):
    path = save(rig, content)
    assert_one_line(rig.cli("run", "--", "true"), str(path), phrase, status=2)


def test_unknown_names_come_with_the_nearest(rig, served):
    assert_one_line(rig.cli("run", "--keyfile=x", "true"), "--keyfile=x; the nearest is --key-file", status=2)
    assert_one_line(rig.cli("sevre"), "the nearest is serve", status=2)
    assert_one_line(rig.cli("run", "--settings", "none", "true"), "cannot read the settings file none", status=2)
    result = rig.cli("run", "true", env={"OUTBOARD_LAINES": "2", "OUTBOARD_DEBUG": "0", "OUTBOARD_GRACE": "1"})
    assert_one_line(result, "unknown variable OUTBOARD_LAINES is ignored; the nearest is OUTBOARD_LANES", status=0)
    assert_one_line(rig.cli("serve", env={"OUTBOARD_GRACE": "soon"}), 'OUTBOARD_GRACE is "soon"', status=2)
