"""This module scrapes any engine's metrics page, and reads it into one set of names."""

from collections import Counter, defaultdict
from dataclasses import dataclass, field
from functools import cache
from statistics import fmean
from typing import NamedTuple, Self

import httpx
from prometheus_client.parser import text_string_to_metric_families

from runtime.errors import UserError
from runtime.ports import is_loopback
from tuner.config.engine import BUILTIN
from tuner.engines import ENGINES
from tuner.engines.adapter import VLLM_SERIES

MAX_PAGE_BYTES = 32 * 2**20
HISTOGRAMS = ("ttft", "tpot", "e2e")
_GAUGES = ("running", "waiting", "kv_usage", "rows_per_draft")
_TIMEOUT_SECONDS = 10
_tls = cache(httpx.create_ssl_context)  # each takes 30 ms, and a deployment may have many replicas

DIALECTS: dict[str, tuple[tuple[str, ...], dict[str, str]]] = {
    BUILTIN: (("specdec_",), VLLM_SERIES)
}
DIALECTS |= {name: (engine.prefixes, engine.series) for name, engine in ENGINES.items()}
# From a sample's name to its engine and our name for it.
_KNOWN = {
    prefix + series + suffix: (engine, ours + suffix)
    for engine, (prefixes, names) in DIALECTS.items()
    for prefix in prefixes
    for ours, series in names.items()
    for suffix in (("_bucket", "_sum", "_count") if ours in HISTOGRAMS else ("",))
}

Key = tuple[str, float]  # our name for a series, and its position or bucket bound, else 0


class DraftCounts(NamedTuple):
    drafts: float  # This counts the steps in which a request drafted.
    drafted: float
    accepted: float
    accepted_by_position: list[float]


@dataclass
class Reading:
    """A reading has counts over a span of time, and gauges at its end. Those of replicas add up."""

    counts: Counter[Key] = field(default_factory=Counter)
    gauges: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    engines: set[str] = field(default_factory=set)

    def add(self, other: Self) -> None:
        self.counts.update(other.counts)
        self.engines |= other.engines
        for name, values in other.gauges.items():
            self.gauges[name] += values

    def count(self, name: str) -> float:
        return self.counts[name, 0]

    def indexed(self, name: str) -> list[tuple[float, float]]:
        return sorted((index, value) for (key, index), value in self.counts.items() if key == name)

    def draft_counts(self) -> DraftCounts | None:
        """Return what was drafted and accepted, or None if nothing was drafted."""
        count, gauges = self.count, self.gauges
        drafts = count("drafts") or count("drafted_at")  # TensorRT-LLM counts only by position.
        drafted, accepted = count("draft_tokens"), count("accepted_tokens")
        if drafts and not drafted and gauges.get("rows_per_draft"):
            # SGLang counts only steps. Each yields a token more than it accepts, as a prefill does.
            drafted = drafts * (fmean(gauges["rows_per_draft"]) - 1)
            accepted = max(count("generation_tokens") - count("requests") - drafts, 0)
        if drafts <= 0 or drafted <= 0:
            return None
        return DraftCounts(drafts, drafted, accepted, [n for _, n in self.indexed("accepted_at")])


def parse_page(page: str) -> dict[str, Reading]:
    """Return each replica's totals since it started, by the `instance` that Prometheus adds."""
    replicas: dict[str, Reading] = defaultdict(Reading)
    wanted = "\n".join(
        line for line in page.splitlines() if line.split("{")[0].split(" ")[0] in _KNOWN
    )
    try:
        for family in text_string_to_metric_families(wanted):
            for sample in family.samples:
                labels, (engine, name) = sample.labels, _KNOWN[sample.name]
                if not 0 <= sample.value < 2**63 or labels.get("tp_rank", "0") != "0":
                    continue
                reading = replicas[labels.get("instance", "")]
                reading.engines.add(engine)
                if name in _GAUGES:
                    reading.gauges[name].append(sample.value)
                else:
                    index = labels.get(
                        "le", labels.get("position", labels.get("token_position", 0))
                    )
                    value = sample.value if name.endswith("_sum") else round(sample.value)
                    reading.counts[name, float(index)] += value  # type: ignore[assignment]
    except (ValueError, IndexError, KeyError) as error:
        raise UserError(f"its page is not in Prometheus' text format ({error})") from error
    return replicas


class MetricsSource:
    """A source is the address of an engine, or of a Prometheus server that scrapes many."""

    def __init__(self, address: str, prometheus: bool, api_key: str | None) -> None:
        try:
            url = httpx.URL(address if "://" in address else f"http://{address}")
        except httpx.InvalidURL as error:
            raise UserError(f"That is not an address: {error}.") from error
        if prometheus:
            match = {"match[]": f'{{__name__=~"{"|".join(_KNOWN)}"}}'}
            url = url.copy_with(path=f"{url.path.rstrip('/')}/federate", params=match)
        elif url.path.rstrip("/") in ("", "/v1"):
            url = url.copy_with(path="/metrics")
        self._url, self.name = url, str(url.copy_with(userinfo=b"", query=None))
        headers = {"Authorization": f"Bearer {api_key}"} if api_key else {}
        remote = not is_loopback(url.host)  # else a proxy would look on its own machine
        self._client = httpx.Client(
            headers=headers,
            timeout=_TIMEOUT_SECONDS,
            trust_env=remote,
            verify=_tls(trust_env=remote),
        )
        self._last: dict[str, Counter[Key]] = {}

    def totals(self) -> dict[str, Reading]:
        page = bytearray()
        try:
            with self._client.stream("GET", self._url) as reply:
                if not reply.is_success:
                    raise UserError(
                        f"it answered {reply.status_code}; are its metrics switched on?"
                    )
                for chunk in reply.iter_bytes():
                    page += chunk
                    if len(page) > MAX_PAGE_BYTES:
                        raise UserError("its page is over the limit of 32 MiB")
            if replicas := parse_page(page.decode(errors="replace")):
                return replicas
            raise UserError("its page has no metrics of an engine that we know")
        except (httpx.HTTPError, UserError) as error:
            raise UserError(f"Cannot read {self.name}: {str(error).rstrip('.')}.") from error

    def since_last(self) -> Reading:
        """Return what has happened since the last scrape.

        A replica seen for the first time only sets its starting point. One whose counts fell has
        restarted, so all that it shows is new.
        """
        change = Reading()
        for instance, reading in self.totals().items():
            now = reading.counts
            before = self._last.get(instance, now)
            if any(value < before[key] for key, value in now.items()):
                before = Counter()
            reading.counts = Counter({key: value - before[key] for key, value in now.items()})
            self._last[instance] = Counter({**before, **now})  # a series may go missing for a while
            change.add(reading)
        return change
