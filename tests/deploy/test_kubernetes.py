"""The manifests, in a real API server. No pod runs: there is no kubelet.

Set KUBERNETES_BIN to a folder with etcd, kube-apiserver, kube-controller-manager and kubectl.
"""

import asyncio
import json
import os
from pathlib import Path

import aiohttp
import pytest
import trustme
from aiohttp.test_utils import unused_port

from bridge.config.tables import Server
from tests.deploy.support import FILES, output_of, until_served
from tests.processes import running

BIN = Path(os.environ.get("KUBERNETES_BIN", ""))
TOKEN = "made-up-cluster-token"

pytestmark = pytest.mark.skipif("KUBERNETES_BIN" not in os.environ, reason="set KUBERNETES_BIN")


@pytest.fixture
async def kubectl(harness):
    folder, authority = harness.folder, trustme.CA()
    authority.cert_pem.write_to_path(folder / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(folder / "tls")
    (folder / "tokens").write_text(f"{TOKEN},admin,1,system:masters\n")
    etcd, etcd_peer = (f"http://127.0.0.1:{unused_port()}" for _ in range(2))
    port, options = unused_port(), {"cwd": folder, "env": {"HOME": str(folder)}}
    cluster = {"server": f"https://127.0.0.1:{port}", "certificate-authority": "ca.pem"}
    access = {
        "clusters": [{"name": "test", "cluster": cluster}],
        "users": [{"name": "test", "user": {"token": TOKEN}}],
        "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
        "current-context": "test",
    }
    (folder / "access").write_text(json.dumps(access))

    async def start(name, flags):
        words = (f"--{flag}={value}" for flag, value in flags.items())
        await harness.stack.enter_async_context(running(BIN / name, *words, **options))

    await start(
        "etcd",
        dict.fromkeys(("listen-client-urls", "advertise-client-urls"), etcd)
        | dict.fromkeys(("listen-peer-urls", "initial-advertise-peer-urls"), etcd_peer)
        | {"initial-cluster": f"default={etcd_peer}"},
    )
    keys = ("tls-cert", "tls-private-key", "service-account-key", "service-account-signing-key")
    await start(
        "kube-apiserver",
        {f"{key}-file": "tls" for key in keys}
        | dict.fromkeys(("bind-address", "advertise-address"), "127.0.0.1")
        | {"secure-port": port, "etcd-servers": etcd, "endpoint-reconciler-type": "none"}
        | {"token-auth-file": "tokens", "service-account-issuer": cluster["server"]},
    )
    async with aiohttp.ClientSession(headers={"Authorization": f"Bearer {TOKEN}"}) as http:
        await until_served(http, f"{cluster['server']}/readyz", 90, ssl=False)
    controllers = "deployment,replicaset,serviceaccount,horizontalpodautoscaling"
    await start(
        "kube-controller-manager",
        {"kubeconfig": "access", "secure-port": 0, "leader-elect": "false"}
        | {"controllers": controllers},
    )
    return lambda *words, **more: output_of(
        BIN / "kubectl", "--kubeconfig=access", *words, **options, **more
    )


async def test_the_manifests_are_accepted_and_make_two_pods(kubectl):
    await kubectl("label", "namespace", "default", "pod-security.kubernetes.io/enforce=restricted")
    manifests = (FILES / "kubernetes.yaml").read_text()
    apply = ("apply", "--validate=strict", "--warnings-as-errors", "--filename=-")
    misspelt = manifests.replace("readinessProbe", "readynessProbe")
    assert "unknown field" in await kubectl(*apply, "--dry-run=server", stdin=misspelt, code=1)
    assert (await kubectl(*apply, stdin=manifests)).count(" created\n") == 4

    async def found(*what):
        return json.loads(await kubectl("get", *what, "--output=json"))

    async with asyncio.timeout(60):  # the autoscaler asks for the second
        while len(pods := (await found("pods"))["items"]) < 2:  # noqa: ASYNC110
            await asyncio.sleep(0.5)
    name, labels, spec = pods[0]["metadata"]["name"], pods[0]["metadata"]["labels"], pods[0]["spec"]
    assert (await found("service/callbridge"))["spec"]["selector"].items() <= labels.items()
    assert (await found("pdb/callbridge"))["spec"]["selector"]["matchLabels"].items() <= (
        labels.items()
    )
    assert Server(node=name).node == name
    wait_s = spec["containers"][0]["lifecycle"]["preStop"]["sleep"]["seconds"]
    assert spec["terminationGracePeriodSeconds"] >= wait_s + Server().drain_s + 30
