"""A real API server, which knows the operators' kinds and enforces the `restricted` level."""

import json
import os
import secrets
import signal
import subprocess
from contextlib import ExitStack, contextmanager

import trustme

from tests.deploy.chart import Objects
from tests.deploy.stack import ROOT, run
from tests.support.servers import Server, free_port

KINDS = "deployments,statefulsets,configmaps,secrets,services,scaledobjects,servicemonitors"


class Cluster:
    def __init__(self, folder):
        self.folder, self.config = folder, folder / "kubeconfig"
        self.env = {**os.environ, "KUBECONFIG": str(self.config), "HOME": str(folder)}

    def kubectl(self, *words, **options):
        return run("kubectl", "--warnings-as-errors", *words, env=self.env, **options)

    def helm(self, *words, **options):
        return run("helm", *words, env=self.env, **options)

    def objects(self, namespace, kinds=KINDS):
        return Objects(json.loads(self.kubectl("get", kinds, "-n", namespace, "-ojson"))["items"])

    def namespace(self, name):
        self.kubectl("create", "namespace", name)
        self.kubectl("label", "namespace", name, "pod-security.kubernetes.io/enforce=restricted")
        return name

    @contextmanager
    def running(self, program, *flags):
        server = Server(self.folder / program, [program, *flags]).launch()
        try:
            yield server
        finally:
            server.stop(signal.SIGKILL)


@contextmanager
def started(folder):
    cluster, token, port = Cluster(folder), secrets.token_hex(), free_port()
    store, peer = (f"http://127.0.0.1:{free_port()}" for _ in range(2))
    trustme.CA().private_key_pem.write_to_path(folder / "key.pem")
    (folder / "tokens.csv").write_text(f"{token},admin,1,system:masters\n")
    server = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "apiserver.crt"}
    config = {
        "clusters": [{"name": "it", "cluster": server}],
        "users": [{"name": "it", "user": {"token": token}}],
        "contexts": [{"name": "it", "context": {"cluster": "it", "user": "it"}}],
        "current-context": "it",
    }
    cluster.config.write_text(json.dumps(config))
    etcd = ["etcd", f"--data-dir={folder}/data", f"--listen-peer-urls={peer}", "--unsafe-no-fsync"]
    etcd += [f"--listen-client-urls={store}", f"--advertise-client-urls={store}"]
    apiserver = [
        "kube-apiserver",
        f"--etcd-servers={store}",
        f"--cert-dir={folder}",
        f"--secure-port={port}",
        "--bind-address=127.0.0.1",
        "--advertise-address=127.0.0.1",
        "--endpoint-reconciler-type=none",
        "--service-cluster-ip-range=10.0.0.0/24",
        f"--token-auth-file={folder}/tokens.csv",
        "--service-account-issuer=https://localhost",
        f"--service-account-key-file={folder}/key.pem",
        f"--service-account-signing-key-file={folder}/key.pem",
        # No controller makes the default account, or takes a new node's taint away.
        "--disable-admission-plugins=ServiceAccount,TaintNodesByCondition",
    ]

    def is_ready():
        ask = ["kubectl", "get", "--raw=/readyz"]
        return not subprocess.run(ask, env=cluster.env, capture_output=True).returncode

    with ExitStack() as running:
        running.enter_context(cluster.running(*etcd))
        running.enter_context(cluster.running(*apiserver)).wait_until(is_ready)
        if crds := os.environ.get("OPERATOR_CRDS"):  # a folder with those of other releases
            cluster.kubectl("create", f"--filename={crds}")
        else:
            crds = run(ROOT / ".tools/operators/bin/python", "-I", "tests/deploy/operator_crds.py")
            cluster.kubectl("create", "--filename=-", input=crds)
        cluster.kubectl("wait", "--for=condition=Established", "crds", "--all")
        yield cluster
