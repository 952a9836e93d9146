"""The dashboard and the alert rules, against a real Prometheus that scrapes real programs."""

import json
import re
import shutil
import subprocess
from pathlib import Path
from urllib.parse import urlencode

import pytest
import yaml

from kvatlas import Client
from tests.support.engines import fetch
from tests.support.nodes import MODEL, Nodes, prompt
from tests.support.processes import free_address, wait_until

ROOT = Path(__file__).parents[2]
ALERTS = ROOT / "deploy/monitoring/alerts.yaml"
DASHBOARD = ROOT / "deploy/monitoring/dashboard.json"

pytestmark = pytest.mark.skipif(
    not (shutil.which("prometheus") and shutil.which("promtool")),
    reason="prometheus and promtool are not installed (Debian: prometheus)",
)


def promtool(*arguments, stdin=None):
    done = subprocess.run(["promtool", *arguments], input=stdin, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr


def test_promtool_accepts_the_rules_and_a_low_hit_rate_fires_only_for_its_pool(tmp_path):
    promtool("check", "rules", ALERTS)
    series = {}
    for model, hits in (("low", 500), ("high", 700)):
        tokens = f'kvatlas_prompt_tokens_total{{model="{model}",bucket="%s"}}'
        series |= {tokens % "hit_cpu": hits, tokens % "evicted": 1_000 - hits}
        series[f'kvatlas_placements_total{{model="{model}"}}'] = 60
    firing = 'ALERTS{alertname="KvatlasHitRateLow",alertstate="firing",model="low",severity="info"}'
    test = {
        "interval": "1m",
        "input_series": [{"series": s, "values": f"0+{step}x60"} for s, step in series.items()],
        "promql_expr_test": [
            {"expr": "ALERTS", "eval_time": "50m", "exp_samples": [{"labels": firing, "value": 1}]}
        ],
    }
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_each_outage_fires_its_own_alert(tmp_path):
    series = {
        'kvatlas_warning{model="stale",kind="cannot_serve"}': "1x20",
        'kvatlas_warning{model="halved",kind="capacity_lost"}': "1x20",
        'kvatlas_warning{model="well",kind="cannot_serve"}': "0x20",
        'kvatlas_refused_placements_total{model="full"}': "0+60x20",
        'kvatlas_placements_total{model="full"}': "0+1x20",
        'kvatlas_engine_refusals_total{model="full"}': "0x20",
        'kvatlas_refused_placements_total{model="refusing"}': "0+54x20",
        'kvatlas_placements_total{model="refusing"}': "0+60x20",
        'kvatlas_engine_refusals_total{model="refusing"}': "0+54x20",
        'kvatlas_nodes{model="gone",state="ready"}': "3x5 stale",
    }
    firing = [
        {"labels": f'{{alertname="Kvatlas{name}",model="{model}"}}', "value": 1}
        for name, model in [
            ("NoNodeTakesTraffic", "stale"),
            ("CapacityLost", "halved"),
            ("RequestsRefused", "full"),
            ("RequestsRefused", "refusing"),
            ("PoolGone", "gone"),
        ]
    ]
    query = 'sum by (alertname, model) (ALERTS{alertstate="firing"})'
    test = {
        "interval": "1m",
        "input_series": [{"series": name, "values": values} for name, values in series.items()],
        "promql_expr_test": [{"expr": query, "eval_time": "15m", "exp_samples": firing}],
    }
    (tmp_path / "test.yaml").write_text(json.dumps({"rule_files": [str(ALERTS)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "test.yaml")


def test_prometheus_scrapes_every_program_and_has_all_that_rules_and_panels_name(processes):
    server, agent_http, address = processes.server(), free_address(), free_address()
    config = processes.folder / "prometheus.yaml"
    (tokens := processes.folder / "tokens").write_text("a-token-that-is-long-enough\n")
    guarded = processes.server("--admin-token-file", tokens)
    processes.kvatlas("gateway", "--server", server.address, "--listen", gateway := free_address())
    targets = [server.http, agent_http, guarded.http, gateway]
    job = {"job_name": "kvatlas", "static_configs": [{"targets": targets}]}
    scraping = {"global": {"scrape_interval": "250ms"}, "scrape_configs": [job]}
    config.write_text(json.dumps(scraping | {"rule_files": [str(ALERTS)]}))
    processes.program(
        *("prometheus", f"--config.file={config}", f"--web.listen-address={address}"),
        f"--storage.tsdb.path={processes.folder / 'tsdb'}",
    )
    nodes = Nodes(processes, server.address, ['a"\\b'], "--http", agent_http)
    with Client(server.address, timeout_s=30) as client:
        nodes.store('a"\\b', prompt(1))
        nodes.settle(client)
        client.place(MODEL, prompt(1)).finish(cached_tokens=96)
    for target in (server.http, agent_http):
        promtool("check", "metrics", stdin=fetch(f"http://{target}/metrics")[1])

    def values(query):
        status, text = fetch(f"http://{address}/api/v1/query?{urlencode({'query': query})}")
        assert status == 200, (query, text)
        return [float(series["value"][1]) for series in json.loads(text)["data"]["result"]]

    def scraped():
        return values("sum(kvatlas_prompt_tokens_total) + sum(up)") == [129 + len(targets)]

    wait_until(scraped, timeout=60, retry_on=(OSError, AssertionError))
    assert values('kvatlas_prompt_tokens_total{bucket="index_error"}') == [32]
    assert values('sum(kvatlas_query_duration_seconds_count{kind="place"})') == [1]

    (group,) = yaml.safe_load(ALERTS.read_text())["groups"]
    panels = json.loads(DASHBOARD.read_text())["panels"]
    queries = [
        each["expr"] for each in (*group["rules"], *(t for p in panels for t in p["targets"]))
    ]
    assert len(queries) > 20
    for query in queries:
        query = query.replace("$model", MODEL).replace("$__rate_interval", "1m")
        values(query)
        for selector in re.findall(r"kvatlas_\w+(?:\{.*?\})?", query):
            wait_until(lambda selector=selector: values(selector))
