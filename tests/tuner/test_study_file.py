import pytest

from runtime import UserError
from tuner.config.study import Load, Study


def load(tmp_path, text):
    (tmp_path / "study.yaml").write_text(text)
    return Study.load(tmp_path / "study.yaml")


def test_the_built_in_study():
    study = Study.load(None)
    assert study.drafts == [
        "ngram",
        "suffix",
        *(f"HuggingFaceTB/SmolLM2-{n}-Instruct" for n in ("135M", "360M")),
    ]
    assert (study.workload.loads, study.objectives) == ([Load("concurrency", 1)], ["throughput"])


def test_values_lists_and_ranges(tmp_path):
    study = load(
        tmp_path,
        "Target: m\nBudget: 2 min\nSLO: {TTFT-p99: 2s}\nObjective: Latency, Throughput\n"
        "workload: {prompts: data\\p.txt, concurrency: [1, 8], rate: 2}\n"
        "search: {draft: [None, NGRAM], k: {Min: 2, Max: 4}, verify_chunk: 16,\n"
        "  prefill_chunk: {min: 100, max: 256}, draft_kv_share: [Even, 10%]}",
    )
    search = study.search
    assert (search.k, search.verify_chunk, search.draft_kv_share) == (
        (2, 3, 4),
        (16,),
        ("even", 0.1),
    )
    assert (search.prefill_chunk, study.drafts) == ((100, 128, 192, 256), ["ngram"])
    assert (study.budget, study.limits) == (120, [("ttft_p99", "ttft", 99, 2)])
    assert (study.objectives, len(study.workload.loads)) == (["latency", "throughput"], 3)
    assert study.workload.prompts == str(tmp_path / "data" / "p.txt")
    assert load(tmp_path, "target: m\nsearch: {k: {1: 5, 8: 0}}").search.k == ({1: 5, 8: 0},)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            "workload: {concurency: 4}",
            "`workload`: unknown key `concurency`; did you mean `concurrency`",
        ),
        (
            "workload: {concurrency: 0}",
            "`workload.concurrency`: must be greater than or equal to 1",
        ),
        ("search: {k: {min: 5, max: 2}}", "`search.k`.*the smaller first"),
        ("search: {k: {min: 1, max: 99}}", "`search.k`.*from 0 to 32"),
        ("search: {k: []}", "`search.k`: give at least one"),
        ("search: {draft_kv_share: 1.5}", "`search.draft_kv_share`.*such as 0.1"),
        ("slo: {ttft: 2s}", "`slo`.*as in `ttft_p95`"),
        ("slo: {ttft_p95: fast}", "`slo.ttft_p95`.*such as 150ms"),
        ("objective: speed", "`objective`: must be 'throughput', 'goodput' or 'latency'"),
        ("objective: goodput", "needs an `slo`"),
        ("k: 4", "unknown key `k`"),
    ],
)
def test_a_mistake_gets_one_line_with_the_key_and_the_fix(text, message, tmp_path):
    with pytest.raises(UserError, match=message) as caught:
        load(tmp_path, f"target: m\n{text}")
    assert "\n" not in str(caught.value)
