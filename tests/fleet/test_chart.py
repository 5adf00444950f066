"""A real API server takes the Helm chart, and its pods' commands work as plain processes."""

import json
import subprocess
from contextlib import ExitStack

import pytest
import yaml

from encoderq_ops.processes import Child, free_port
from tests.support.site import ROOT, environment, eventually, http_get

pytestmark = [pytest.mark.chart, pytest.mark.slow]

CHART = ROOT / "ops/helm/encoderq"
VALUES = {
    "redis": {"existingSecret": "redis"},
    "worker": {
        "image": "encoderq-gpu:1",
        "models": {"minilm": "sentence-transformers/all-MiniLM-L6-v2"},
        "allowModels": ["intfloat/*"],
        "args": ["--max-text-chars", 2_000_000],
        "env": [{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {"name": "hf", "key": "a"}}}],
        "cache": {"persistentVolumeClaim": {"claimName": "models"}},
    },
    "gateway": {"image": "encoderq-gateway:1", "apiKeysSecret": "keys"},
    "keda": {"enabled": True, "moreModels": ["e5-small-v2"]},
}
# It takes any fields, so the API server checks only the metadata of KEDA's object.
STAND_IN_FOR_KEDA = """
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: scaledobjects.keda.sh}
spec:
  group: keda.sh
  scope: Namespaced
  names: {kind: ScaledObject, plural: scaledobjects}
  versions:
    - name: v1alpha1
      served: true
      storage: true
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
"""


def helm(*arguments, values=VALUES, fails=False):
    command = ["helm", *map(str, arguments), "--values", "-"]
    run = subprocess.run(
        command, input=json.dumps(values), capture_output=True, text=True, check=False
    )
    assert bool(run.returncode) == fails, run.stdout + run.stderr
    return run.stdout + run.stderr


def rendered(values):
    text = helm("template", "fleet", CHART, "--kube-version", "1.34.0", values=values)
    return {(x["kind"], x["metadata"]["name"]): x for x in yaml.safe_load_all(text)}


@pytest.fixture
def cluster(tmp_path):
    """Helm's flags for an API server of our own. It has no nodes, so no pod ever runs."""
    store, peer, port = (f"127.0.0.1:{free_port()}" for _ in range(3))
    key, tokens, config = tmp_path / "key.pem", tmp_path / "tokens.csv", tmp_path / "kubeconfig"
    subprocess.run(["openssl", "genrsa", "-out", key, "2048"], check=True, capture_output=True)
    tokens.write_text("secret,admin,admin,system:masters\n")
    config.touch(0o600)
    etcd = [
        *("etcd", f"--data-dir={tmp_path}/etcd", f"--initial-cluster=default=http://{peer}"),
        *(f"--{flag}-client-urls=http://{store}" for flag in ("listen", "advertise")),
        *(f"--{flag}-peer-urls=http://{peer}" for flag in ("listen", "initial-advertise")),
    ]
    server = [
        *("kube-apiserver", f"--etcd-servers=http://{store}", f"--cert-dir={tmp_path}"),
        *("--bind-address=127.0.0.1", f"--secure-port={port.partition(':')[2]}"),
        *("--advertise-address=127.0.0.1", "--endpoint-reconciler-type=none"),
        *(f"--token-auth-file={tokens}", "--service-account-issuer=test"),
        *(f"--service-account-{flag}-file={key}" for flag in ("key", "signing-key")),
    ]
    flags = [f"--kube-apiserver=https://{port}", "--kube-token=secret", f"--kubeconfig={config}"]
    flags.append(f"--kube-ca-file={tmp_path}/apiserver.crt")
    with Child(etcd, tmp_path / "etcd.log"), Child(server, tmp_path / "server.log") as child:
        listing = ["helm", "list", *flags]
        eventually(lambda: not subprocess.run(listing, capture_output=True, check=False).returncode)
        yield flags
        child.process.kill()


def test_it_lints_and_says_what_is_missing():
    helm("lint", "--strict", "--kube-version", "1.34.0", CHART)
    for missing, cause in [("redis", "redis.url"), ("gateway", "gateway.allowAnonymous")]:
        values = {name: part for name, part in VALUES.items() if name != missing}
        assert cause in helm(
            "template", "--kube-version", "1.34.0", CHART, values=values, fails=True
        )


def test_an_api_server_takes_it_with_keda_and_without(cluster, tmp_path):
    (keda := tmp_path / "keda/crds").mkdir(parents=True)
    (keda / "crd.yaml").write_text(STAND_IN_FOR_KEDA)
    (keda.parent / "Chart.yaml").write_text("{apiVersion: v2, name: keda, version: 1.0.0}")
    helm("install", "keda", keda.parent, "--create-namespace", *cluster)
    assert "warning" not in helm("install", "fleet", CHART, *cluster).lower()
    plain = {
        "redis": {"url": "redis://redis:6379/0"},
        "worker": {"image": "encoderq-gpu:2", "allowModels": ["*"]},
        "gateway": {"image": "encoderq-gateway:2", "allowAnonymous": True},
    }
    assert "warning" not in helm("upgrade", "fleet", CHART, *cluster, values=plain).lower()
    plain["worker"]["replicas"] = -1
    assert "spec.replicas" in helm("upgrade", "fleet", CHART, *cluster, values=plain, fails=True)


def test_the_pods_commands_answer_their_probes_and_the_autoscaler(site, tmp_path):
    (keys := tmp_path / "keys").write_text("search a-key-that-is-long-enough\n")
    worker = {"models": {"tiny": str(site.model_folder)}, "resources": {"limits": None}}
    objects = rendered(VALUES | {"worker": VALUES["worker"] | worker})
    ports = {}

    def start(stack, name):
        (container,) = objects["Deployment", f"fleet-{name}"]["spec"]["template"]["spec"][
            "containers"
        ]
        ports[name], usual = free_port(), container["ports"][0]["containerPort"]
        words = "\n".join(container["command"] + container["args"]).replace("0.0.0.0", "127.0.0.1")
        words = words.replace(f"port={usual}", f"port={ports[name]}")
        command = words.replace("/etc/encoderq/keys", str(keys)).split("\n")
        log = tmp_path / f"{name}.log"
        stack.enter_context(Child(command, log, environment(ENCODERQ_REDIS=site.url)))
        for probe in (
            x for key, x in container.items() if key.endswith("Probe") and "httpGet" in x
        ):
            eventually(
                lambda probe=probe: http_get(ports[name], probe["httpGet"]["path"])[0] == 200
            )

    def scaled_by():
        lines = dict(
            x.rsplit(" ", 1) for x in http_get(ports["metrics"], "/metrics")[1].splitlines()
        )
        triggers = objects["ScaledObject", "fleet-worker"]["spec"]["triggers"]
        return [float(lines[each["metadata"]["valueLocation"]]) for each in triggers]

    with ExitStack() as stack:
        start(stack, "metrics")
        assert scaled_by() == [0, 0]
        name = site.send(tenant="search", texts=["a"])
        assert scaled_by() == [0, 1]
        start(stack, "worker")
        assert site.only_reply(name)["status"] == "ok"
        assert scaled_by() == [0, 0]
        start(stack, "gateway")
        key = {"Authorization": "Bearer a-key-that-is-long-enough"}
        eventually(lambda: '"id":"tiny"' in http_get(ports["gateway"], "/v1/models", **key)[1])
