"""Settings, and the one line that each kind of mistake gets."""

import shutil
import socket
import time

import pytest
from cli_rig import OTHER_KEY, VERDICT, assert_one_line, greeting, mock_server, wait_until


@pytest.fixture(params=["outboard run", "shim alone"])
def client(request, rig, is_sanitized):
    def attempt(**variables):
        command = [rig.outboard, "run", "echo", "ran"] if request.param == "outboard run" else [rig.member]
        start = time.monotonic()
        result = rig.finish(*command, env={"OUTBOARD_KEY": OTHER_KEY, **variables})
        assert time.monotonic() - start < (8 if is_sanitized else 5)  # a sanitized program is slow to start and end
        return result

    return attempt


def test_no_server(client):
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{reserved.getsockname()[1]}"
        assert_one_line(client(OUTBOARD_SERVER=address), address, "outboard serve")


def test_wrong_key(client, served):
    assert_one_line(client(), "wrong key", served.address, "OUTBOARD_KEY")
    assert served.workers() == []


@pytest.mark.parametrize(
    ("answer", "phrases"),
    [
        (greeting(version=3), ["protocol version 3", "upgrade Outboard on the client"]),
        (greeting(version=1), ["protocol version 1", "upgrade Outboard on the server"]),
        (b"SSH-2.0-Mock\r\n", ["not an Outboard server"]),
        (b"", ["did not answer"]),
        (None, ["closed the connection"]),
        (greeting() + VERDICT.pack(1, b"", b""), ["could not prove"]),
        (greeting() + VERDICT.pack(4, b"busy\nforged line" + b"x" * 400, b""), ["busy\\x0aforged line"]),
    ],
    ids=["newer", "older", "other service", "silent", "hangs up", "impostor", "refuses"],
)
def test_a_server_that_is_not_ours(client, answer, phrases):
    with mock_server(answer) as address:
        assert_one_line(client(OUTBOARD_SERVER=address), address, *phrases)


def test_no_gpu_on_the_server(rig):
    served = rig.serve(env={"OUTBOARD_TEST_DEVICES": "0"})
    assert_one_line(rig.cli("run", "echo", "ran"), "no GPU", served.address, "nvidia-smi")
    assert "warning: no GPU" in served.log.read_text()


def test_a_library_that_is_no_driver(rig):
    rig.serve("--driver", "libm.so.6")
    assert_one_line(rig.cli("run", "echo", "ran"), "libm.so.6 is not a CUDA driver", "--driver")


def test_a_failed_check_is_tried_again_and_a_passed_one_is_not(rig):
    driver = rig.home / "driver.so"
    served = rig.serve("--driver", driver)
    assert_one_line(rig.cli("run", "echo", "ran"), "driver does not load", str(driver))
    shutil.copy(rig.driver, driver)
    assert rig.cli("run", "echo", "ran").stdout == "ran\n"
    wait_until(lambda: not served.workers())
    driver.unlink()
    assert rig.cli("run", "echo", "ran").stdout == "ran\n"


@pytest.mark.parametrize(
    ("flags", "variables"),
    [
        (["--server={address}"], {"OUTBOARD_SERVER": "not an address"}),
        ([], {"OUTBOARD_SERVER": " tcp://{address}\r", "SCUDA_SERVER": "not an address", "SCUDA_PORT": "no port"}),
        ([], {"LUPINE_SERVER": "{address}"}),
        ([], {"SCUDA_SERVER": "127.0.0.1", "SCUDA_PORT": "{port}"}),
        (["--server", "localhost:{port}"], {}),
    ],
)
def test_ways_to_name_the_server(rig, served, flags, variables):
    values = {"address": served.address, "port": served.port}
    environment = {"OUTBOARD_SERVER": ""} | {name: text.format(**values) for name, text in variables.items()}
    result = rig.cli("run", *(flag.format(**values) for flag in flags), rig.member, env=environment)
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    "script",
    [
        'OUTBOARD_KEY=$WRONG OUTBOARD_KEY_FILE=absent "$0" run --key-file moved -- "$@"',
        'OUTBOARD_KEY=$(cat moved) OUTBOARD_KEY_FILE=absent "$0" run -- "$@"',
        'OUTBOARD_KEY_FILE=moved "$0" run -- "$@"',
        'cat moved | "$0" run --key-file /dev/stdin -- "$@"',
        'mkdir outboard; cp moved outboard/key; XDG_CONFIG_HOME=$PWD "$0" run -- "$@"',
    ],
)
def test_ways_to_give_the_key(rig, served, script):
    rig.key_file.rename(rig.home / "moved")
    command = ["sh", "-c", 'cd /; exec "$0"', rig.member]
    result = rig.finish("sh", "-c", script, rig.outboard, *command, env={"WRONG": OTHER_KEY})
    assert (result.returncode, result.stderr) == (0, "")


@pytest.mark.parametrize(
    ("layout", "encoding"),
    [
        ("{key}", "ascii"),
        ("{upper}\r\n", "utf-8-sig"),
        ("# kl\u00ed\u010d to the lab\r\n{key}\r\n", "utf-16"),  # one byte of U+010D is a carriage return
        ("\n\n \t{key}\u00a0 \n\n\x1a", "utf-8"),
        ('# the lab\'s GPU, caf\u00e9\r"{key}" # mine', "latin-1"),
    ],
)
def test_a_key_file_reads_the_same_however_it_was_saved(rig, served, layout, encoding):
    key = rig.key_file.read_text().strip()
    rig.key_file.write_bytes(layout.format(key=key, upper=key.upper()).encode(encoding))
    assert rig.cli("run", "echo", "ran").stdout == "ran\n"


@pytest.mark.parametrize("text", ["", OTHER_KEY[1:], OTHER_KEY + "0", "g" + OTHER_KEY[1:], OTHER_KEY + " " * 5000])
def test_text_that_is_no_key(rig, served, text):
    rig.key_file.write_text(text)
    assert_one_line(rig.cli("run", "true"), str(rig.key_file), "64 hexadecimal digits", status=2)


@pytest.mark.parametrize(("path", "status"), [("absent", 1), (".config", 1), ("/dev/zero", 2)])
def test_a_key_file_that_cannot_be_read(rig, served, path, status):
    assert_one_line(rig.cli("run", "--key-file", path, "true"), path, "key", status=status)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [
        (["launch"], "launch"),
        (["run"], "missing the command"),
        (["run", "true"], "OUTBOARD_SERVER"),
        (["run", "--sever", "x", "true"], "--sever"),
        (["run", "--server", "--", "true"], "missing value for --server"),
        (["run", "--server", "127.0.0.1:70000", "true"], "65535"),
        (["run", "--server", "127.0.0.1:0", "true"], "port"),
        (["run", "--server", ":1", "true"], "no host"),
        (["run", "--server", "a\nb", "true"], "a\\x0ab"),
        (["serve", "extra"], "extra"),
        (["serve", "--listen", "127.0.0.1:x"], "--listen"),
        (["worker"], "outboard serve"),
    ],
)
def test_a_mistake_on_the_command_line(rig, arguments, phrase):
    assert_one_line(rig.cli(*arguments), phrase, status=2)


@pytest.mark.parametrize(
    ("arguments", "phrase"),
    [(["--help"], "serve"), (["serve", "--help"], "--port-file"), (["run", "-h"], "--report"), (["--version"], "0.")],
)
def test_help(rig, arguments, phrase):
    result = rig.cli(*arguments)
    assert (result.returncode, result.stderr) == (0, "")
    assert phrase in result.stdout
