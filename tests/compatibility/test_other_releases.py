"""Each kind of client, and the server, meets a peer of another release, and says which to upgrade.
test_other_formats.c does the same for the protocols of the store and the library, and test_mixed_builds.py for
the operations of a CUDA session."""

import hmac
import socket
import sys

import pytest
from c_facts import ROOT, Unit
from cli_rig import GREETING, VERDICT, greeting, mock_server

CUDA = "import ctypes; raise SystemExit(ctypes.CDLL('libcuda.so.1').cuInit(0) != 0)"
NVML = "import ctypes; raise SystemExit(ctypes.CDLL('libnvidia-ml.so.1').nvmlInit_v2() != 0)"
STORE = "import outboard; outboard.Store()"
LIBRARY = """
import ctypes, os
library, hub, endpoint = ctypes.CDLL('liboutboard.so.1'), ctypes.c_void_p(), ctypes.c_void_p()
library.ob_last_error.restype = ctypes.c_char_p
library.ob_hub_create(bytes(32), ctypes.c_size_t(32), ctypes.byref(hub))
library.ob_hub_connect(hub, os.environb[b'OUTBOARD_SERVER'], 10000, ctypes.byref(endpoint))
raise SystemExit(library.ob_last_error().decode())
"""
COMMANDS = [["run", "true"], ["status"], ["kill", "1"], ["store", "ls"], ["doctor"], ["nvidia-smi", "-L"]]


@pytest.fixture(scope="module")
def constants():
    return Unit(ROOT / "src/link/greeting.h").constants


@pytest.mark.parametrize(("step", "older"), [(+1, "client"), (-1, "server")])
def test_each_client_says_which_end_speaks_the_older_protocol(lab, constants, step, older):
    libraries = lab.build_dir / "lib"
    env = {"LD_LIBRARY_PATH": f"{libraries}/outboard:{libraries}", "PYTHONPATH": f"{libraries}/python"}
    programs = [[sys.executable, "-Sc", script] for script in (CUDA, NVML, STORE, LIBRARY)]
    for program in programs + [[lab.outboard, *command] for command in COMMANDS]:
        with mock_server(greeting(version=constants["OB_PROTOCOL_VERSION"] + step)) as address:
            done = lab.finish(*program, env=env | {"OUTBOARD_SERVER": address, "OUTBOARD_KEY": "5e" * 32})
        assert done.returncode != 0 and f"upgrade Outboard on the {older}" in done.stderr + done.stdout, program


def test_the_server_tells_its_version_whatever_is_asked(lab, constants):
    server, version = lab.open(), constants["OB_PROTOCOL_VERSION"]
    for request in [number for name, number in constants.items() if name.startswith("OB_REQUEST_")] + [999]:
        for other in (version - 1, version + 1):
            with server.connect() as client:
                client.sendall(greeting(other, request))
                assert GREETING.unpack(client.recv(GREETING.size, socket.MSG_WAITALL))[:2] == (b"OUTBOARD", version)


def test_a_request_of_a_later_release_is_told_to_upgrade_the_server(lab, constants):
    with lab.open().connect() as client, client.makefile("rb") as answers:
        ours = greeting(constants["OB_PROTOCOL_VERSION"], request=999)
        client.sendall(ours)
        transcript = ours + answers.read(GREETING.size)
        client.sendall(hmac.digest(bytes.fromhex(lab.key_file.read_text()), b"C" + transcript, "sha256"))
        outcome, reason, _ = VERDICT.unpack(answers.read(VERDICT.size))
    assert outcome == constants["OB_OUTCOME_REFUSED"] and b"upgrade Outboard there" in reason
