"""Against a real API server and etcd on loopback. There is no node: the test plays the kubelet, and runs the pod's
command and each `kubectl exec` as local processes."""

import contextlib
import json
import os
import signal
import subprocess
import urllib.request
from pathlib import Path

import pytest
from via_rig import find_program, free_port, is_listening, step, wait_until

pytestmark = pytest.mark.integration

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".deps/kubernetes/bin"
KUBECTL = """#!/bin/sh
case " $* " in *" exec --stdin "*) ;; *) exec "{real}" "$@" ;; esac
while [ "$1" != -- ]; do shift; done
shift
echo $$ >"{home}/exec.pid"
HOME="{home}/pod" OUTBOARD_LIFELINE="{home}/pod/lifeline" exec "$@"
"""


@pytest.fixture
def kubectl(via):
    etcd, server, real = (find_program(name, PROGRAMS) for name in ("etcd", "kube-apiserver", "kubectl"))
    folder, (store, peer, port) = via.home / "cluster", (free_port() for _ in range(3))
    folder.mkdir()
    subprocess.run(
        ["openssl", "ecparam", "-genkey", "-name", "prime256v1", "-noout", "-out", folder / "key"], check=True
    )
    (folder / "tokens").write_text("token,admin,1,system:masters\n")
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": str(folder / "apiserver.crt")}
    configuration = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": "token"}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "config").write_text(json.dumps(configuration))
    (folder / "kubectl").write_text(KUBECTL.format(real=real, home=via.home))
    (folder / "kubectl").chmod(0o755)
    via.environment |= {"KUBECONFIG": str(folder / "config"), "PATH": f"{folder}:{via.environment['PATH']}"}
    store_url, peer_url = f"http://127.0.0.1:{store}", f"http://127.0.0.1:{peer}"
    commands = [
        f"{etcd} --data-dir=data --listen-client-urls={store_url} --advertise-client-urls={store_url}"
        f" --listen-peer-urls={peer_url} --initial-advertise-peer-urls={peer_url} --initial-cluster=default={peer_url}",
        f"{server} --etcd-servers={store_url} --bind-address=127.0.0.1 --advertise-address=127.0.0.1"
        f" --secure-port={port} --endpoint-reconciler-type=none --cert-dir=. --token-auth-file=tokens"
        " --service-account-key-file=key --service-account-signing-key-file=key --service-account-issuer=test"
        " --service-cluster-ip-range=10.0.0.0/24 --watch-cache=false --enable-priority-and-fairness=false",
    ]

    def run(*arguments, check=True):
        result = via.finish(real, "--namespace=lab", *arguments)
        assert not check or (result.returncode, result.stderr) == (0, "")  # so a warning fails too
        return result.stdout

    with contextlib.ExitStack() as stack:
        for command, listens_on in zip(commands, (store, port), strict=True):
            daemon = stack.enter_context(subprocess.Popen(command.split(), cwd=folder, env={"GOGC": "400"}))
            stack.callback(daemon.kill)
            wait_until(lambda: is_listening(listens_on), 90)  # noqa: B023
        wait_until(lambda: run("create", "namespace", "lab", check=False), 90)
        run(
            "label",
            "namespace",
            "lab",
            *(f"pod-security.kubernetes.io/{mode}=restricted" for mode in ("enforce", "warn")),
        )
        run("create", "serviceaccount", "default")
        yield run


def check_probes(via, container):
    """Runs the container's arguments here, on loopback and with a key of our own."""
    ports = {each["name"]: each["containerPort"] for each in container["ports"]}
    address = f"127.0.0.1:{free_port()}"
    local = {f"0.0.0.0:{ports['metrics']}": address, "/etc/outboard/key": via.home / "key"}
    assert container["args"][0] == "serve" and set(local) <= set(container["args"])
    served = via.serve(*(local.get(each, each) for each in container["args"][1:]))
    del via.environment["OUTBOARD_SERVER"]
    wait_until(lambda: "serving" in served.log.read_text())
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    for probe in (container["readinessProbe"]["httpGet"], container["livenessProbe"]["httpGet"]):
        with opener.open(f"http://{address}{probe['path']}") as got:
            assert (probe["port"], got.status) == ("metrics", 200)
    served.process.terminate()


def test_the_manifests_and_the_pod_are_accepted_and_the_pod_serves_and_goes(via, kubectl):
    applied = kubectl("apply", "--validate=strict", "--kustomize", ROOT / "packaging/kubernetes")
    assert applied.splitlines() == ["service/outboard created", "deployment.apps/outboard created"]
    deployment = json.loads(kubectl("get", "deployment", "outboard", "--output=json"))
    check_probes(via, *deployment["spec"]["template"]["spec"]["containers"])

    def pods():
        return json.loads(kubectl("get", "pods", "--output=json"))["items"]

    def report(pod, status):
        kubectl("patch", "pod", pod["metadata"]["name"], "--subresource=status", "-p", json.dumps({"status": status}))

    via.environment |= {"OUTBOARD_VIA": "kubernetes", "OUTBOARD_VIA_OPTIONS": "--namespace lab"}
    (via.home / "patch.yaml").write_text("spec:\n  nodeSelector:\n    gpu: h100\n")
    client = via.start_client("--via-gpus", "2", "--via-pod", "patch.yaml", "--via-image", "mine:1")
    assert "waiting for pod outboard-" in client.stderr.readline()
    (pod,) = pods()
    (container,) = pod["spec"]["containers"]
    assert pod["spec"]["nodeSelector"] == {"gpu": "h100"}
    assert (container["image"], container["resources"]["limits"]) == ("mine:1", {"nvidia.com/gpu": "2"})
    (via.home / "pod").mkdir()
    lifeline = {"OUTBOARD_LIFELINE": str(via.home / "pod/lifeline"), "VIA_TEST": ""}
    first_process = via.start(*container["command"], env=lifeline, start_new_session=True)
    try:
        report(pod, {"phase": "Running"})
        _, key = client.stdout.readline().split()
        assert step(client) == "ok" and key not in json.dumps(pod)
        os.kill(int((via.home / "exec.pid").read_text()), signal.SIGKILL)
        assert step(client) == "ok" and first_process.poll() is None
        client.kill()
        assert first_process.wait(20) == 0
    finally:
        os.killpg(first_process.pid, signal.SIGKILL)
    via.assert_nothing_is_left()
    assert pods() == []

    failing = via.start(via.outboard, "run", "true")
    failing.stderr.readline()
    state = {"waiting": {"reason": "ErrImagePull", "message": "no such image"}}
    report(*pods(), {"containerStatuses": [{"name": "outboard", "state": state}]})
    assert "cannot run (Pending ErrImagePull no such image)" in failing.communicate()[1]
    assert failing.returncode == 1 and pods() == []
