"""The alert rules, in Prometheus's own tool."""

import json
import re

import aiohttp
import yaml

from tests.deploy.support import FILES, output_of
from tests.harness import ADMIN_TOKEN
from tests.processes import Node, write_config
from tests.support import program

RULES = yaml.safe_load((FILES / "alerts.yml").read_text())["groups"][0]["rules"]
# Half an hour of a node that is well, a sample a minute. 0+6x30 starts at 0 and grows by 6.
WELL = {
    "up": "1x30",
    "workers": "4x30",
    "wanted_workers": "4x30",
    "worker_restarts_total": "2x30",
    'passed_requests_total{outcome="unreachable"}': "0x25 40x4",
    "model_up": "1x30",
    'calls_total{reason="caller_hung_up"}': "0+100x30",
    'calls_total{reason="line_lost"}': "0+4x30",
    'refused_calls_total{why="draining"}': "0+1x30",
    'refused_calls_total{why="full"}': "3x30",
    "dial_failures_in_a_row": "2x30",
    "expired_dials_total": "1x30",
    "live_calls": "260x30",
    "max_calls": "300x30",
    "loop_lag_seconds": "0.01x30",
    'reply_delay_seconds_bucket{le="3.0"}': "0+95x30",
    'reply_delay_seconds_bucket{le="5.0"}': "0+100x30",
    'reply_delay_seconds_bucket{le="+Inf"}': "0+100x30",
    "reply_delay_seconds_count": "0+100x30",
    "underruns_total": "0+5x30",
}
TROUBLES = {
    "NodeDown": {"up": "0x30"},
    "NoNodes": {"up": "1x5"},
    "WorkerDown": {"workers": "3x30"},
    "WorkerDied": {"worker_restarts_total": "2x20 3x9"},
    "PeerUnreachable": {'passed_requests_total{outcome="unreachable"}': "0+2x30"},
    "ModelDown": {"model_up": "0x30"},
    "CallsFailing": {'calls_total{reason="line_lost"}': "0+6x30"},
    "CallersTurnedAway": {'refused_calls_total{why="full"}': "3x27 4x2"},
    "DialsFailing": {"dial_failures_in_a_row": "3x30"},
    "DialsExpiring": {"expired_dials_total": "1x27 2x2"},
    "NearlyFull": {"live_calls": "280x30"},
    "LoopLag": {"loop_lag_seconds": "0.03x30"},
    "SlowReplies": {'reply_delay_seconds_bucket{le="3.0"}': "0+85x30"},
    "ChoppyAudio": {"underruns_total": "0+15x30"},
}


def labelled(series):
    name, _, labels = series.removesuffix("}").partition("{")
    return f'{name if name == "up" else f"callbridge_{name}"}{{job="callbridge",{labels}}}'


def case(changes, *alerts):
    series = [{"series": labelled(k), "values": v} for k, v in (WELL | changes).items()]
    firing = [{"labels": f'{{alertname="Callbridge{alert}"}}', "value": 1} for alert in alerts]
    check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
    return {"input_series": series, "promql_expr_test": [check | {"exp_samples": firing}]}


async def test_each_rule_fires_for_its_trouble_and_for_no_other(tmp_path):
    assert {rule["alert"] for rule in RULES} == {f"Callbridge{alert}" for alert in TROUBLES}
    cases = [case({}), *(case(changes, alert) for alert, changes in TROUBLES.items())]
    tests = [each | {"interval": "1m"} for each in cases]
    path = tmp_path / "cases.yml"
    path.write_text(json.dumps({"rule_files": [str(FILES / "alerts.yml")], "tests": tests}))
    assert "SUCCESS" in await output_of(program("promtool"), "test", "rules", path)


async def test_a_node_has_every_metric_that_the_rules_read(harness):
    model = {"provider": "openai", "api_key": "made-up", "url": "ws://127.0.0.1:1"}
    tables = {"carriers": {"twilio": {"auth_token": "made-up", "api_url": "http://127.0.0.1:1"}}}
    tables["agents"] = {"default": {"model": model}}
    tables["server"] = {"port": 0, "workers": 2, "metrics_token": ADMIN_TOKEN}
    config = write_config(harness.folder / "a.toml", tables)
    async with Node.serving(config) as node, aiohttp.ClientSession() as http:
        headers = {"Authorization": f"Bearer {ADMIN_TOKEN}"}
        async with http.get(f"{node.local_url}/metrics", headers=headers) as response:
            offered = set(re.findall(r"# TYPE (\w+)", await response.text()))
    read = re.findall(r"callbridge_\w+", " ".join(rule["expr"] for rule in RULES))
    assert {re.sub(r"_(bucket|count)$", "", name) for name in read} - offered == set()
