"""The rules and the Grafana dashboard, against the real promtool and Prometheus."""

import json
import re
import subprocess

import httpx
import pytest

from experiments.benchmarks.servers import our_command, serving
from tests.helpers import eventually
from tests.services import program, prometheus
from tests.tuner.worlds import finished_study, world
from tuner.commands.monitoring import write_monitoring
from tuner.engines.metrics import MetricsSource
from tuner.storage.files import yaml_text
from tuner.watch.polling import scrape_once

ALERTS = "AcceptanceDrift SpeculationLosing SpeculationOff LoadDrift SloMissed_ttft_p95 KvCacheFull"


def promtool(*arguments, **options):
    command = [program("promtool"), *map(str, arguments)]
    done = subprocess.run(command, capture_output=True, text=True, check=False, **options)
    assert done.returncode == 0, done.stdout + done.stderr


def vllm(drafts=600, length=3.3, batch=1, kv=0.5, slow=0):
    """Counters by their gain in a minute, and gauges. The study below expects 3.3 at k = 4."""
    counters = {
        "generation_tokens_total": 2000,
        "spec_decode_num_drafts_total": drafts,
        "spec_decode_num_draft_tokens_total": 4 * drafts,
        "spec_decode_num_accepted_tokens_total": round((length - 1) * drafts),
        **{
            f'time_to_first_token_seconds_bucket{{le="{bound}"}}': count
            for bound, count in (("1", 100 - slow), ("2.5", 100 - slow), ("5", 100), ("+Inf", 100))
        },
    }
    series = {name: f"0+{gain}x60" for name, gain in counters.items()}
    series |= {"num_requests_running": f"{batch}+0x60", "kv_cache_usage_perc": f"{kv}+0x60"}
    return {f"vllm:{name}": values for name, values in series.items()}


def sglang(tokens):
    counters = {"generation_tokens": tokens + 10, "num_requests": 10, "spec_verify_calls": 600}
    series = {f"sglang:{name}_total": f"0+{gain}x60" for name, gain in counters.items()}
    return series | {"sglang:spec_num_draft_tokens": "5+0x60"}


CASES = {
    "steady": (vllm(), ""),
    "drifted": (vllm(length=2.2), "AcceptanceDrift"),
    "useless": (vllm(length=1.1), "AcceptanceDrift SpeculationLosing"),
    "off": (vllm(drafts=0), "SpeculationOff"),
    "off by its schedule": (vllm(drafts=0, batch=20), "LoadDrift"),
    "slow and full": (vllm(slow=20, kv=0.99), "SloMissed_ttft_p95 KvCacheFull"),
    "sglang steady": (sglang(1980), ""),
    "sglang drifted": (sglang(1300), "AcceptanceDrift"),
}


@pytest.fixture(scope="module")
def tuned_rules(tmp_path_factory):
    folder, predictor = tmp_path_factory.mktemp("rules"), world(slo={"ttft_p95": "2s"})
    finished_study(folder, predictor, predictor.base.replace(draft="d", k={1: 4, 16: 0}))
    write_monitoring(folder, folder)
    return folder / "specdec-rules.yaml"


@pytest.mark.parametrize("case", CASES)
def test_each_alert_fires_when_it_should_and_no_other(case, tuned_rules, tmp_path):
    series, firing = CASES[case]
    assert set(firing.split()) <= set(ALERTS.split())
    assert set(re.findall(r"alert: (\w+)", tuned_rules.read_text())) == set(ALERTS.split())
    check = {
        "expr": 'count by (alertname) (ALERTS{alertstate="firing"})',
        "eval_time": "50m",
        "exp_samples": [{"labels": f'{{alertname="{x}"}}', "value": 1} for x in firing.split()],
    }
    inputs = [{"series": name, "values": values} for name, values in series.items()]
    test = {"interval": "1m", "input_series": inputs, "promql_expr_test": [check]}
    (tmp_path / "t.yaml").write_text(yaml_text({"rule_files": [str(tuned_rules)], "tests": [test]}))
    promtool("test", "rules", tmp_path / "t.yaml")


def test_prometheus_scrapes_our_server_and_every_panel_has_data(base, toys, tmp_path):
    write_monitoring(tmp_path, None)
    promtool("check", "rules", tmp_path / "specdec-rules.yaml")
    panels = json.loads((tmp_path / "specdec-grafana.json").read_text())["panels"]
    empty = {t["expr"].replace("$job", ".+") for panel in panels for t in panel["targets"]}
    (tmp_path / "c.yaml").write_text(yaml_text(base.replace(draft=toys.draft).as_dict()))
    with (
        serving(our_command(tmp_path / "c.yaml"), tmp_path / "log") as server,
        prometheus(
            server.url.removeprefix("http://"), tmp_path / "specdec-rules.yaml", tmp_path
        ) as url,
    ):

        def all_answer():
            body = {"prompt": "x", "max_tokens": 300, "ignore_eos": True}
            httpx.post(f"{server.url}/v1/completions", json=body, timeout=120).raise_for_status()
            for query in list(empty):
                rows = httpx.get(f"{url}/api/v1/query", params={"query": query}).json()
                if any(row["value"][1] != "NaN" for row in rows["data"]["result"]):
                    empty.remove(query)
            return not empty

        assert len(empty) == 13
        eventually(all_answer)
        promtool("check", "metrics", input=httpx.get(f"{server.url}/metrics").text)
        direct, relayed = MetricsSource(server.url, False, None), MetricsSource(url, True, None)
        wanted = scrape_once([direct], None).acceptance_by_position
        assert eventually(lambda: scrape_once([relayed], None).acceptance_by_position == wanted)
        assert wanted[0] > 0
