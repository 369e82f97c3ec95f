import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from prometheus_client import generate_latest

from runtime import UserError
from runtime.ports import free_port
from tests.helpers import counted, mixed_params, prompts
from tests.tuner.worlds import finished_study, world
from tuner.engines.metrics import MetricsSource, Reading, parse_page
from tuner.watch import history
from tuner.watch.monitor import Monitor
from tuner.watch.polling import keep_scraping, scrape_once
from tuner.watch.signals import Signals, read_signals


@pytest.fixture(scope="module")
def pages():
    """Serves `pages[path]` on loopback."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            page = served.get(self.path.partition("?")[0])
            self.send_response(200 if page else 404)
            self.end_headers()
            self.wfile.write((page or "").encode())

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        served = {"url": f"127.0.0.1:{server.server_port}"}
        threading.Thread(target=server.serve_forever).start()
        yield served
        server.shutdown()


def page_of(prefix="vllm:", labels="", drafts=100, k=5, accepted=240, **others):
    series = {
        "spec_decode_num_drafts_total": drafts,
        "spec_decode_num_draft_tokens_total": drafts * k,
        "spec_decode_num_accepted_tokens_total": accepted,
        "generation_tokens_total": drafts + accepted,
        "num_requests_running": 1,
    }
    return "".join(f"{prefix}{name}{labels} {value}\n" for name, value in (series | others).items())


def test_a_proxy_is_not_asked_for_a_page_on_this_machine(pages, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("no_proxy", "")
    assert once(pages, page_of()).acceptance_length == 3.4


def once(pages, page, monitor=None):
    pages["/metrics"] = page
    return scrape_once([MetricsSource(pages["url"], False, None)], monitor)


SGLANG = {"spec_verify_calls_total": 100, "spec_num_draft_tokens": 6, "num_requests_total": 10}
TRTLLM = {'spec_decode_drafted_tokens_total{token_position="0"}': 100}


@pytest.mark.parametrize(
    ("engine", "page"),
    [
        (
            "vllm",
            page_of(labels='{engine="0"}', drafts=40, accepted=90)
            + page_of(labels='{engine="1"}', drafts=60, accepted=150),
        ),
        ("aphrodite", page_of("aphrodite:")),
        ("llama.cpp", page_of("llamacpp:")),
        ("sglang", page_of("sglang:", **SGLANG, generation_tokens_total=350)),
        ("trtllm", page_of("trtllm_", **TRTLLM)),
    ],
    ids=lambda value: value[:9],
)
def test_every_engine_reads_into_one_vocabulary(engine, page, pages):
    signals = once(pages, page)
    assert (signals.engines, signals.acceptance_rate, signals.acceptance_length) == (
        [engine],
        0.48,
        3.4,
    )


def test_our_own_engine_through_the_command(pages, engine_with, toys, tuner):
    engine = engine_with(draft=toys.draft)
    counted(engine, prompts(4), mixed_params(4))
    pages["/metrics"], totals = (
        generate_latest(engine.metrics.registry).decode(),
        engine.scheduler.counters,
    )
    said = json.loads(tuner("watch", pages["url"], "--once", "--json").communicate()[0])
    assert said["acceptance_rate"] == totals.accepted_tokens / totals.draft_tokens
    assert said["acceptance_by_position"] == [
        n / totals.drafts for n in totals.accepted_per_position
    ]
    assert set(said["mean_seconds"]) == {"ttft", "tpot", "e2e"}


def test_no_speculation_and_no_engine_are_said(pages):
    assert "Speculation is off" in once(pages, "vllm:generation_tokens_total 50\n").conclusion
    for page, message in (("<html>", "no metrics of an engine"), ("", "answered 404")):
        with pytest.raises(UserError, match=message):
            once(pages, page)


def test_restarts_missing_series_and_a_replica_that_is_down(pages):
    down = MetricsSource(f"user:secret@127.0.0.1:{free_port()}", False, None)
    scrapes = keep_scraping([MetricsSource(pages["url"], True, None), down], None, 0, 300)

    def scrape(*replicas):
        pages["/federate"] = "".join(replicas)
        return next(scrapes)

    a, b = ({"labels": f'{{instance="{name}"}}'} for name in "ab")
    assert scrape(page_of(**a)).generation_tokens == 0
    assert scrape(page_of(**a, drafts=110, accepted=270), page_of(**b)).generation_tokens == 40
    assert scrape('vllm:num_requests_running{instance="a"} 1\n').generation_tokens == 40
    signals = scrape(page_of(**a, drafts=120, accepted=280), page_of(**b, drafts=5, accepted=10))
    assert (signals.generation_tokens, signals.acceptance_length) == (75, 3)
    assert "Cannot read" in signals.alerts["unreachable"]
    assert "secret" not in signals.model_dump_json()


@pytest.fixture(scope="module")
def monitor(tmp_path_factory):
    predictor = world(slo={"tpot_p95": "120ms"})
    folder = tmp_path_factory.mktemp("s")
    finished_study(folder, predictor, predictor.base.replace(draft="d", k=7), 2)
    return Monitor(folder)


def traffic(chance, batch=1, seed=0):
    accepted = np.minimum(np.random.default_rng(seed).geometric(1 - chance, 400) - 1, 7).sum()
    return page_of(drafts=400, k=7, accepted=accepted, num_requests_running=batch)


def test_steady_traffic_raises_nothing_and_a_shift_raises_drift(pages, monitor):
    assert not any(once(pages, traffic(0.8, seed=seed), monitor).alerts for seed in range(8))
    shifted = once(pages, traffic(0.4), monitor)
    assert (list(shifted.alerts), shifted.recommendation.k) == (["drift"], 3)


def test_load_that_makes_speculation_lose_and_speculation_silently_off(pages, monitor):
    loaded = once(pages, traffic(0.8, batch=32), monitor)
    assert (set(loaded.alerts), loaded.recommendation.k) == ({"load", "losing"}, 0)
    assert list(once(pages, "vllm:generation_tokens_total 500\n", monitor).alerts) == ["off"]


@pytest.mark.parametrize(
    ("counts", "state"),
    [
        ((96, 99, 100), "met"),
        ((5, 50, 100), "missed"),
        ((5, 99, 100), "unresolved"),
        ((3, 3, 3), "too few"),
    ],
)
def test_the_slo_is_judged_as_far_as_the_buckets_allow(counts, state, pages, monitor):
    name = "vllm:request_time_per_output_token_seconds_bucket"
    page = "".join(
        f'{name}{{le="{le}"}} {n}\n' for le, n in zip(("0.1", "0.15", "+Inf"), counts, strict=True)
    )
    assert once(pages, page, monitor).slo["tpot_p95"].startswith(state)


def test_history_is_bounded_and_survives_a_cut_line(tmp_path, monkeypatch):
    monkeypatch.setattr(history, "MAX_BYTES", 2000)
    path = tmp_path / history.FILE
    for second in range(200):
        history.append(path, Signals(time=second, engines=[], speculating=False))
        path.write_bytes(path.read_bytes()[: -9 if second == 198 else None])
    assert path.stat().st_size <= 2000
    assert [scrape.time for scrape in history.read(path, 1000)][-2:] == [197, 199]


EXTREMES = st.sampled_from(["0", "-5", "7", "1000", "1e-300", "1e18", "1e308", "9" * 400, "NaN"])


@given(st.lists(EXTREMES, min_size=5, max_size=5))
def test_absurd_values_are_judged_without_a_crash(monitor, values):
    names = (line.split()[0] for line in page_of().splitlines())
    reading = Reading()
    for replica in parse_page("\n".join(map("{} {}".format, names, values))).values():
        reading.add(replica)
    monitor.judge(reading, signals := read_signals(reading, 0, 1))
    assert json.loads(json.dumps(signals.model_dump(), allow_nan=False))["generation_tokens"] >= 0


@given(st.text('{}="\\, le01.e+InfNa\n#'))
def test_a_mangled_page_is_read_or_refused(tail):
    try:
        replicas = parse_page(f"vllm:e2e_request_latency_seconds_bucket{tail}")
    except UserError:
        return
    assert all(np.isfinite(list(reading.counts.values())).all() for reading in replicas.values())
