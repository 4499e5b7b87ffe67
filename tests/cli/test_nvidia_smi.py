"""The supplied nvidia-smi, against a server whose own is a script."""

import os
import shlex

import pytest
from cli_rig import assert_one_line, is_gone, wait_until

ECHO = 'touch server-bin/ran; for each; do echo "[$each]"; done'


@pytest.fixture
def serve_smi(rig):
    def serve(script, **options):
        program = rig.home / "server-bin/nvidia-smi"
        program.parent.mkdir()
        program.write_text(f"#!/bin/sh\n{script}\n")
        program.chmod(0o755)
        variables = {"PATH": f"{program.parent}:{os.defpath}", "OUTBOARD_TEST_OPEN_FOLDER": str(program.parent)}
        return rig.serve(env=variables, **options)

    return serve


def test_output_and_status_come_back_whole(rig, serve_smi):
    serve_smi("seq 200000; echo problem >&2; exit 6")
    result = rig.cli("run", "nvidia-smi")
    assert (result.returncode, result.stderr) == (6, "problem\n")
    assert result.stdout == "".join(f"{number}\n" for number in range(1, 200001))


def test_queries_are_passed_as_they_are(rig, serve_smi):
    serve_smi(ECHO)
    for query in [
        "",
        "-L",
        "--query-gpu=name,memory.used --format=csv",
        "--query-gpu 'name, pci.bus_id' --format csv,noheader,nounits -i GPU-12ab-34 -lms 100",
        "-q -x -d MEMORY,POWER --id=0000:01:00.0 -l",
        "-l 1 -i 0",
        "dmon -c 1 -s pucm",
        "topo -m",
        "topo -p2p r",
        "nvlink --status",
        "mig -lgip",
    ]:
        arguments = shlex.split(query)
        result = rig.cli("run", "nvidia-smi", *arguments)
        assert (result.stdout, result.stderr) == ("".join(f"[{each}]\n" for each in arguments), "")


def test_anything_else_is_refused_by_the_server(rig, serve_smi):
    serve_smi(ECHO)
    for request, culprit in [
        ("-pm 1", "-pm"),
        ("-c 3", "-c"),
        ("-i 0 -r", "-r"),
        ("-i -r", "-i"),
        ("-l -r", "-r"),
        ("-l daemon", "daemon"),
        ("-lgc 300", "-lgc"),
        ("-q -f out", "-f"),
        ("--filename=out", "--filename"),
        ("-q --debug=log", "--debug"),
        ("dmon -f out", "-f"),
        ("nvlink -re", "-re"),
        ("mig -cgi 9", "-cgi"),
        ("daemon", "daemon"),
        ("-L dmon", "dmon"),
        ("'-q -u'", "-q -u"),
        ("-L=1", "-L=1"),
        ("-i '0;touch server-bin/ran'", "-i"),
        ("''", ""),
    ]:
        result = rig.cli("run", "nvidia-smi", *shlex.split(request))
        assert_one_line(result, "queries only", f'"{culprit}', status=2)
    assert_one_line(rig.cli("run", "nvidia-smi", *["-L"] * 257), "at most 256", status=2)
    assert_one_line(rig.cli("run", "nvidia-smi", "-i", "0" * 20000), "16384 bytes", status=2)
    assert not (rig.home / "server-bin/ran").exists()


def test_a_loop_streams_and_ends_with_its_client(rig, serve_smi):
    serve_smi("sleep 600 & echo $$ $!; wait")
    client = rig.start(rig.outboard, "run", "nvidia-smi", "-l", "1")
    script, sleeper = map(int, client.stdout.readline().split())
    client.kill()
    wait_until(lambda: is_gone(script) and is_gone(sleeper), seconds=1)


def test_a_server_that_dies_meanwhile_is_named(rig, serve_smi):
    served = serve_smi("echo started; exec sleep 600")
    client = rig.start(rig.outboard, "run", "nvidia-smi", "dmon")
    client.stdout.readline()
    served.process.kill()
    assert client.wait(timeout=5) == 1
    assert f"lost the server at {served.address}" in client.stderr.read()


def test_it_writes_to_a_terminal_only_if_the_client_does(rig, serve_smi):
    serve_smi("test -t 1")
    assert rig.cli("run", "nvidia-smi").returncode == 1
    screen, terminal = os.openpty()
    with open(screen), open(terminal):
        assert rig.cli("run", "nvidia-smi", stdout=terminal).returncode == 0


def test_a_server_without_one_says_so(rig):
    rig.serve(env={"PATH": str(rig.home)})
    assert_one_line(rig.cli("run", "nvidia-smi"), "server cannot run nvidia-smi", "PATH", status=127)


def test_a_server_inside_outboard_run_uses_its_own(rig, served, serve_smi):
    serve_smi("echo inner", prefix=[rig.outboard, "run", "--"])
    assert rig.cli("run", "nvidia-smi").stdout == "inner\n"


TABLE = """\
|   0  NVIDIA H200      Off |  {other} |   {other} |
+-------------------------------------------------------------+
| Processes:                                                  |
|  GPU   GI   CI              PID   Type   Process name       |
|        ID   ID                                              |
|=============================================================|
|    0   N/A  N/A {ours:>15}      C   outboard 77        |
|    0     1    0 {theirs:>15}      G   Process name       |
+-------------------------------------------------------------+
"""
REPORTS = {
    "-l 1": TABLE * 2,
    "-q": "  Serial : {other}\n  Process ID     : {ours}\n  Process ID     : {theirs}\n",
    "-q -x": "\t<serial>{other}</serial>\n\t<pid>{ours}</pid>\n\t<pid>{theirs}</pid>",
    "--query-compute-apps=pid,used_memory --format=csv": "pid, used [MiB]\n{ours}, {other}\n{theirs}, {other}\n",
    "--query-accounted-apps 'gpu_name, PID' --format=csv,noheader": "H {other}, {ours}\n",
    "--query-compute-apps=name,pid,used_memory --format=csv,nounits": "a, {other}, b, {theirs}, {other}\n",
    "--query-compute-apps=used_memory --format=csv,nounits": "{other}\n",
    "--query-gpu=memory.used,memory.free --format=csv,nounits": "{other}, {other}\n",
    "pmon": "# gpu         pid   type\n    0 {ours:>11}     C  {other}\n    1           -     -\n",
    "pmon -o DT": " 20300131   12:00:00      0 {theirs:>11}     C  {other}\n",
    "dmon": "    0 {other:>11}\n",
}


def test_process_ids_are_the_clients_or_marked_as_the_servers(lab):
    """The report comes in small pieces, which end anywhere."""
    report, program = lab.figures / "report", lab.home / "nvidia-smi"
    program.write_text(f"#!/bin/sh\ndd if={report} bs=7 status=none\n")
    program.chmod(0o755)
    lab.open(env={"PATH": f"{lab.home}:{os.defpath}"})
    own, worker = lab.puppet().process.pid, lab.sessions()[0]["worker_pid"]
    for query, form in REPORTS.items():
        report.write_text(form.format(ours=worker, theirs=own, other=worker))
        result = lab.cli("run", "nvidia-smi", *shlex.split(query))
        assert (result.stdout, result.stderr) == (form.format(ours=own, theirs=10_000_000 + own, other=worker), "")
