"""Programs that `outboard run` did not start, or whose environment was cleaned; and `outboard env`."""

import json
import os
import shutil
import socket
import string
import sys

import pytest
from cli_rig import assert_one_line
from stats_rig import PRELUDE

NVML = "import ctypes; print(ctypes.CDLL('libnvidia-ml.so.1').nvmlInit_v2())"
WORKED = "results are right"


@pytest.fixture
def shims(rig):
    return {"LD_LIBRARY_PATH": str(rig.build_dir / "lib/outboard")}


@pytest.fixture
def saxpy(rig):
    return rig.build_dir / "examples/saxpy"


@pytest.fixture
def settle(rig, served):
    """Leaves the server and its key to be found only through the settings file that this writes."""
    del rig.environment["OUTBOARD_SERVER"]
    rig.key_file.rename(rig.home / "lab.key")

    def write(text="server = {}\n[run]\nkey-file = ~/lab.key\n", encoding="utf-8"):
        rig.key_file.with_name("settings").write_bytes(text.format(served.address).encode(encoding))

    return write


def cleaned(rig, shims):
    kept = {name: value for name, value in rig.environment.items() if name.endswith("SAN_OPTIONS")}
    return ["env", "-i", f"HOME={rig.home}/nowhere", *(f"{name}={value}" for name, value in (kept | shims).items())]


def test_the_shims_and_nvidia_smi_fall_back_on_the_settings_file(rig, settle, shims, saxpy, direct):
    settle("SERVER: {}\r\n[serve]\r\nkey-file = no\r\n[Run]\r\nKey_File = '~/lab.key' # mine\r\n", "utf-16")
    assert WORKED in rig.finish(saxpy, env=shims).stdout
    nvml = rig.finish(*direct.foreign(sys.executable, "-c", NVML), env=shims)
    assert (nvml.stdout, nvml.stderr) == ("0\n", "")
    assert "no server is named" not in rig.finish(rig.build_dir / "lib/outboard/bin/nvidia-smi", "-L").stderr


def test_a_variable_wins_over_the_file(rig, served, settle, shims, saxpy):
    settle("server = unix:///nowhere\nvia = slurm\nkey-file = ~/lab.key\n")
    for variable in ("OUTBOARD_SERVER", "LUPINE_SERVER"):
        assert WORKED in rig.finish(saxpy, env=shims | {variable: served.address}).stdout


def test_a_switch_in_the_file_reaches_the_shim(rig, settle, shims, direct):
    settle("server = {}\nkey-file = ~/lab.key\nstrict-sync = On\n")
    uploads = (
        PRELUDE
        + """
for _ in range(50): released.cuMemcpyHtoD_v2(word, b"1234", 4)
released.outboard_read_counters(counters := (ctypes.c_uint64 * 7)()), print(counters[1] >= 50)"""
    )
    command = direct.foreign(sys.executable, "-c", uploads)
    assert rig.finish(*command, env=shims).stdout == "True\n"
    assert rig.finish(*command, env=shims | {"OUTBOARD_STRICT_SYNC": "0"}).stdout == "False\n"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "write `server = HOST` in "),
        ("via = ssh://box\n", "only `outboard run` and `outboard.connect`"),
        ("server = {}\nlanes = 99\n", "settings, line 2: lanes"),
        ("server = a:b:c\n", "settings, line 1: server"),
        ("server = {}\nrelaxed = maybe\n", 'line 2: relaxed is "maybe"; write yes or no'),
        ("server\n", "line 1: server has no value"),
        ("server = {}\n= 3\n", "line 2: write NAME = VALUE"),
    ],
)
def test_a_mistake_in_the_file_is_named(rig, settle, shims, saxpy, text, cause):
    settle(text)
    done = rig.finish(saxpy, env=shims)
    assert done.returncode != 0 and cause in done.stderr.splitlines()[0], done.stderr


def test_a_job_ignores_the_file_that_it_was_told_to_ignore(rig, served, saxpy):
    rig.key_file.with_name("settings").write_text("not a setting, = at all")
    assert WORKED in rig.cli("run", "--settings", os.devnull, saxpy).stdout
    assert rig.cli("doctor", "--settings", os.devnull, "--json").stdout.count('"round-trip"') == 1


@pytest.mark.parametrize("starter", [[], ["sh", "-c", '"$@"; exit', "sh"]], ids=["itself", "a child"])
def test_a_cleaned_environment_stays_in_its_job(rig, served, shims, saxpy, starter):
    done = rig.cli("run", "--report", "report", *starter, *cleaned(rig, shims), saxpy)
    assert (WORKED in done.stdout, done.stderr) == (True, "")
    assert json.loads((rig.home / "report").read_text())["places"]


def test_a_cleaned_environment_joins_the_innermost_job(rig, served, shims, saxpy):
    inner = [rig.outboard, "run", "--server", rig.serve().address, *cleaned(rig, shims), saxpy]
    assert WORKED in rig.cli("run", "--server", served.address, *inner).stdout
    assert "session" not in served.log.read_text()


def test_a_job_gives_its_settings_only_to_its_descendants(rig, served):
    job = rig.start(rig.outboard, "run", "sh", "-c", "echo; read line")
    job.stdout.readline()
    with socket.socket(socket.AF_UNIX) as outsider:
        outsider.connect(f"\0outboard-job-of-{job.pid}-0")
        assert outsider.recv(4096) == b""


# ---- outboard env ----

ODD = 'it\'s "a" $(touch made) `touch made` \\ key\n!'


def test_a_shell_gets_the_gpu_from_it(rig, served, saxpy):
    key = shutil.copy(rig.key_file, rig.home / ODD)
    printed = rig.cli("env", "--key-file", ODD, "--no-cache", "--lanes", "2").stdout
    assert rig.key_file.read_text().strip() not in printed
    rig.key_file.unlink()
    del rig.environment["OUTBOARD_SERVER"]
    script = (
        'eval "$1"; "$2" >&2 && printf "%s|" "$OUTBOARD_KEY_FILE" "$LD_LIBRARY_PATH" "$PYTHONPATH" "$OUTBOARD_LANES"'
    )
    done = rig.finish("sh", "-c", script, "sh", printed, saxpy, env={"PYTHONPATH": "/mine", "OUTBOARD_KEY": "stale"})
    folder = rig.build_dir.resolve() / "lib/outboard"
    assert done.stdout == f"{key}|{folder}|{folder}/python:/mine|2|", done.stderr
    assert not (rig.home / "made").exists()


def variables_of(form, text):
    """What each tool makes of its form."""
    if form == "env":
        return dict(line.split("=", 1) for line in text.splitlines())
    if form == "vscode":
        return {name: value.replace("${env:PATH}", os.defpath) for name, value in json.loads(text).items()}
    return {name: string.Template(value).substitute(PATH=os.defpath) for name, value in json.loads(text)["env"].items()}


@pytest.mark.parametrize("form", ["env", "vscode", "jupyter"])
def test_each_form_is_all_that_a_program_needs(rig, settle, saxpy, form):
    settle("server = {}\n[run]\nkey-file = ~/lab.key\nrelaxed\n")
    variables = variables_of(form, rig.cli("env", "--format", form).stdout)
    assert variables["OUTBOARD_RELAXED"] == "1"
    assert WORKED in rig.finish(*cleaned(rig, variables), saxpy).stdout
    assert form == "env" or variables["PATH"].endswith(f"/lib/outboard/bin:{os.defpath}")


def test_a_dev_container_mounts_what_its_variables_name(rig, served):
    printed = json.loads(rig.cli("env", "--format", "devcontainer", "--server", "a,b").stdout)
    build = rig.build_dir.resolve()
    paths = [build / "lib/outboard", build / "bin/outboard", rig.key_file]
    assert printed["mounts"] == [f"type=bind,source={path},target={path},readonly" for path in paths]
    assert printed["remoteEnv"]["LD_LIBRARY_PATH"] == f"{paths[0]}:${{containerEnv:LD_LIBRARY_PATH:{paths[0]}}}"
    assert printed["remoteEnv"]["OUTBOARD_SERVER"] == "a:14833,b:14833"


def test_what_a_form_cannot_hold_is_refused(rig, served):
    shutil.copy(rig.key_file, rig.home / ODD)
    for form in ("env", "vscode", "jupyter", "devcontainer"):
        assert_one_line(rig.cli("env", "--format", form, "--key-file", ODD), "character", status=2)
    assert_one_line(rig.cli("env", "--format", "yaml"), "--format", "devcontainer", status=2)
    assert_one_line(rig.cli("env", "--via", "slurm"), "lasts for one job", status=2)


def test_a_key_that_is_in_no_file_is_not_printed(rig, served):
    key = rig.key_file.read_text().strip()
    done = rig.cli("env", env={"OUTBOARD_KEY": key})
    assert (done.returncode, "KEY" in done.stdout, key in done.stderr) == (0, False, False)
    assert "give the program OUTBOARD_KEY" in done.stderr


def test_with_ldconfig_a_child_needs_no_variable_at_all(rig, served, saxpy):
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    if rig.finish(*mounting, "true").returncode != 0:
        pytest.skip("cannot make a mount namespace")
    folder = rig.cli("env", "--format", "ldconfig", env={"OUTBOARD_SERVER": ""}).stdout
    (rig.home / "ld.conf").write_text(folder + "include /etc/ld.so.conf\n")
    script = '/sbin/ldconfig -X -i -f ld.conf -C ld.cache && mount --bind ld.cache /etc/ld.so.cache && exec "$@"'
    done = rig.finish(*mounting, script, "sh", rig.outboard, "run", *cleaned(rig, {}), saxpy)
    assert WORKED in done.stdout, done.stderr
