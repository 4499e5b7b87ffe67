"""`outboard status` and `kill`, metrics, the health check, JSON logs and the drain."""

import http.client
import json
import re
import shutil
import signal
import subprocess
from pathlib import Path

import pytest
from cli_rig import OTHER_KEY, PATIENCE, assert_one_line, wait_until
from shared_server import GIB, MIB, UNAVAILABLE

PROMTOOL = shutil.which("promtool") or shutil.which(Path(__file__).parents[2] / ".deps/promtool")


def get(lab, path):
    port = int(re.search(r"/healthz are on 127.0.0.1:(\d+)", lab.server.log.read_text()).group(1))
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=PATIENCE)
    connection.request("GET", path)
    answer = connection.getresponse()
    result = answer.status, answer.read().decode()
    connection.close()
    return result


def test_the_owner_sees_and_kills_all_and_other_keys_their_own(lab):
    lab.add_key("ada", "--memory", "4GiB", "--host-memory", "3GiB", "--store-memory", "8MiB")
    lab.open()
    assert lab.cli("status").stdout == "no sessions\n"
    owners, adas = lab.puppet(), lab.puppet("ada")
    address = adas("alloc(GIB)")
    adas(f"call('cuMemcpyDtoH_v2', (data := ctypes.create_string_buffer(1000)), {address}, 1000)")
    assert [session["key"] for session in lab.sessions()] == ["owner", "ada"]
    seen = lab.status("ada")
    (session,), (key,) = seen["sessions"], seen["keys"]
    assert (session["session"], session["client"], session["gpus"]) == (2, "127.0.0.1", [0])
    assert GIB < session["memory_bytes"] == key["memory_bytes"] < GIB + 600 * MIB
    assert session["sent_bytes"] > 1000 and session["received_bytes"] > 0
    heading, _, row, total = lab.cli("status").stdout.splitlines()
    assert heading.split()[:5] == ["SESSION", "KEY", "CLIENT", "GPU", "MEMORY"]
    assert row.split()[:6] == ["2", "ada", "127.0.0.1", "0", "1.5", "GiB"] and row.endswith("running")
    assert re.fullmatch(
        r"ada uses 1.5 GiB of 4 GiB in GPU memory, .+iB of 3 GiB in host memory, 0 B of 8 MiB in the store", total
    )
    assert MIB < session["host_memory_bytes"] == key["host_memory_bytes"] < key["host_memory_limit_bytes"] == 3 * GIB
    assert (key["store_bytes"], key["store_limit_bytes"]) == (0, 8 * MIB)
    assert json.loads(lab.start(lab.outboard, "status", "--json", "--watch").stdout.readline())["version"] == 1

    assert_one_line(lab.cli("status", env={"OUTBOARD_KEY": OTHER_KEY}), "wrong key")
    assert_one_line(lab.cli("kill", "1", env=lab.using("ada")), "this key has no session 1")
    assert_one_line(lab.cli("kill", "ada"), "not a session", status=2)
    assert lab.cli("kill", "2").returncode == 0
    wait_until(lambda: lab.logged("session 2 of ada ended"))
    assert adas("info()") == UNAVAILABLE
    assert "the server's owner ran `outboard kill`" in adas.errors.read_text()
    assert owners("hold(plain, MIB)") is None


def test_metrics_are_right_and_promtool_accepts_them(lab):
    lab.add_key("ada", "--memory", "4GiB", "--host-memory", "3GiB", "--store-memory", "8MiB")
    lab.open("--metrics", "127.0.0.1:0")
    lab.puppet("ada")("alloc(GIB)")
    lab.cli("run", "true", env={"OUTBOARD_KEY": OTHER_KEY})
    code, text = get(lab, "/metrics")
    values = {name: int(value) for name, value in re.findall(r"^outboard_(\S+) (\d+)$", text, re.M)}
    assert (code, values["gpus"], values["refusals_total"]) == (200, 1, 1)
    assert (values['sessions{key="ada"}'], values['sessions{key="owner"}']) == (1, 0)
    assert values['gpu_memory_bytes{key="ada"}'] == lab.sessions()[0]["memory_bytes"]
    assert values['gpu_memory_limit_bytes{key="ada"}'] == 4 * GIB
    assert MIB < values['host_memory_bytes{key="ada"}'] < values['host_memory_limit_bytes{key="ada"}'] == 3 * GIB
    assert 'host_memory_limit_bytes{key="owner"}' not in values
    assert (values['store_bytes{key="ada"}'], values['store_limit_bytes{key="ada"}']) == (0, 8 * MIB)
    assert get(lab, "/other")[0] == 404
    if PROMTOOL is None:
        pytest.skip("needs promtool, which scripts/setup fetches on Debian and Ubuntu")
    checked = subprocess.run([PROMTOOL, "check", "metrics"], input=text, text=True, capture_output=True, check=False)
    assert (checked.returncode, checked.stdout + checked.stderr) == (0, "")


def test_a_server_without_a_gpu_is_not_healthy(lab):
    lab.open("--metrics", "127.0.0.1:0", env={"OUTBOARD_TEST_DEVICES": "0"})
    wait_until(lambda: lab.logged("no GPU to serve"))
    assert get(lab, "/healthz") == (503, "no GPU\n")


@pytest.mark.parametrize("ending", ["the program ends", "a second signal"])
def test_sigterm_refuses_new_sessions_and_lets_running_ones_finish(lab, ending):
    served = lab.open("--metrics", "127.0.0.1:0", "--drain-timeout", "1h")
    puppet = lab.puppet()
    assert get(lab, "/healthz") == (200, "ok\n")
    served.process.send_signal(signal.SIGTERM)
    wait_until(lambda: lab.logged("stopping: 1 session may run for up to 60m"))
    wait_until(lambda: re.search("is stopping, and will end this session in (59|60)m", puppet.errors.read_text()))
    assert get(lab, "/healthz") == (503, "draining\n")
    assert_one_line(lab.cli("run", "true"), "it is stopping")
    assert lab.status()["draining"] and puppet("hold(plain, MIB)") is None
    if ending == "the program ends":
        puppet.end()
    else:
        served.process.send_signal(signal.SIGTERM)
    assert served.process.wait(PATIENCE) == 0


def test_every_line_of_a_json_log_is_json_whatever_it_quotes(lab):
    awkward = 'a"\\\n\udcff\udced\udca0\udc80é'
    lab.key_file = lab.home / awkward
    lab.environment["OUTBOARD_KEY_FILE"] = str(lab.key_file)
    lab.open("--log-format", "json", "--park-after", "0.02")
    puppet = lab.puppet()
    wait_until(lambda: lab.logged("is parked"))
    puppet.end()
    wait_until(lambda: lab.logged("session_ended"))
    lines = [json.loads(line) for line in lab.server.log.read_text(encoding="utf-8").splitlines()]
    assert any('a"\\\n' + "\ufffd" * 4 + "é" in line["message"] for line in lines)
    assert all(re.fullmatch(r"\d{4}-\d\d-\d\dT[\d:]{8}\.\d{3}Z", line["time"]) for line in lines)
    events = {line["event"]: (line["key"], line["session"]) for line in lines if "event" in line}
    assert events["session_started"] == events["parked"] == events["session_ended"] == ("owner", 1)
