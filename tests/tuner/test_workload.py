import csv
import io
import json
import tracemalloc
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import UserError
from tests.tuner.worlds import world
from tuner.commands.workload import describe_workload
from tuner.config.study import Load, Workload
from tuner.workload.corpus import build_corpus
from tuner.workload.prompts import PACKAGED, sample_prompts
from tuner.workload.traces import read_trace
from tuner.workload.windows import make_window, trace_notes

TEXTS = ["Où est le café, s'il vous plaît?", "Two; three"]
USER = [[{"role": "user", "content": text}] for text in TEXTS]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def save(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def contents(path):
    return sorted((item.content for item in sample_prompts(path, 0).items), key=str)


SHAREGPT = [
    {"conversations": [{"from": "human", "value": t}, {"from": "gpt", "value": "A"}]} for t in TEXTS
]
FILES = {
    "p.txt": (f"\n{TEXTS[0]}\r\n\r\n  {TEXTS[1]}", TEXTS),
    "latin.txt": ("\n".join(TEXTS).encode("cp1252"), TEXTS),
    "p.csv": (f'id,prompt\n1,"{TEXTS[0]}"\n2,{TEXTS[1]}\n', TEXTS),
    "one-column.csv": ("Prompt\n" + "\n".join(TEXTS), TEXTS),
    "excel.CSV": (
        f'\ufeffPrompts;\r\n;\r\nID; Prompt \r\n1;{TEXTS[0]}\r\n;\r\n2;"{TEXTS[1]}"\r\n',
        TEXTS,
    ),
    "unicode.txt": (f"id\tprompt\n1\t{TEXTS[0]}\n2\t{TEXTS[1]}\n".encode("utf-16"), TEXTS),
    "p.jsonl": ("\n" + lines({"Prompt": text} for text in TEXTS) + "\n", TEXTS),
    "turns.jsonl": (lines({"turns": [text, "And?"]} for text in TEXTS), TEXTS),
    "strings.json": (json.dumps(TEXTS), TEXTS),
    "chat.jsonl": (lines({"messages": messages} for messages in USER), USER),
    "sharegpt.json": (json.dumps(SHAREGPT, indent=2), USER),
    "batch.jsonl": (
        lines({"url": "/v1/chat/completions", "body": {"messages": m}} for m in USER),
        USER,
    ),
}


@pytest.mark.parametrize("name", FILES)
def test_every_format_gives_the_same_prompts(name, tmp_path):
    content, wanted = FILES[name]
    assert contents(save(tmp_path, name, content)) == wanted


@given(
    texts=st.lists(st.text('ab ,;"\n\t|é', min_size=1).map(lambda text: f"x{text}x"), min_size=1),
    delimiter=st.sampled_from(",;\t|"),
    columns=st.integers(1, 3),
)
def test_tables_round_trip(texts, delimiter, columns, tmp_path_factory):
    out = io.StringIO()
    rows = [["prompt", "id", "note"], *([text, "1", "n"] for text in texts)]
    csv.writer(out, delimiter=delimiter).writerows(row[:columns] for row in rows)
    assert contents(save(tmp_path_factory.mktemp("t"), "p.csv", out.getvalue())) == sorted(texts)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("p.jsonl", '{"prompt": "a"}\n{"prompt": ', "line 2: not valid JSON"),
        ("p.jsonl", '{"words": "a"}', "line 1: found no prompt"),
        ("p.jsonl", '{"prompt": "a", "temperature": -1}', "line 1.*`temperature`"),
        ("p.jsonl", '{"prompt": ' + "[" * 100_000 + "}", "nested too deeply"),
        ("p.json", '[{"prompt": "a"}, {', "after item 1"),
        ("p.csv", "id,words\n1,a", "no header row"),
        ("p.csv", "id,prompt\n1,a, and b", "line 2: more cells"),
        ("p.csv", 'id,prompt\n1,"a\n2,b', "check its quotes"),
        ("p.txt", "\n\n", "holds no prompts"),
        ("p.xlsx", b"PK\x03\x04" + bytes(range(256)) * 9, "not a text file"),
        ("t.csv", "timestamp,output_length\n1,2\n2,many", "line 3: `many`"),
        ("t.csv", "timestamp\n01/02/2027 23:59\n02/02/2027 00:01", "day or the month"),
        ("t.csv", "timestamp;model\n1,234;a\n2,345;a", "decimal comma"),
    ],
    ids=lambda value: str(value)[:24],
)
def test_bad_files_name_the_cause(name, content, message, tmp_path):
    with pytest.raises(UserError, match=message):
        describe_workload(save(tmp_path, name, content))


def test_requests_keep_their_own_parameters_and_shared_prefix(tmp_path, worker):
    system = {"role": "system", "content": "Be brief. " * 5}
    bodies = [
        {
            "messages": [system, *USER[0]],
            "temperature": 0.5,
            "max_completion_tokens": 7,
            "tools": [1],
        },
        {"messages": [system, *USER[1]]},
        {"prompt": "raw", "max_tokens": 9},
        {"prompt": "x" * 2000},
    ]
    sample = sample_prompts(save(tmp_path, "b.jsonl", lines({"body": body} for body in bodies)), 0)
    corpus = build_corpus(sample, Workload(max_tokens=33), worker.tokenizer, 1024, 0)
    by_cap = {prompt.params.max_tokens: prompt for prompt in corpus.recorded + corpus.unseen}
    assert {cap: prompt.params.temperature for cap, prompt in by_cap.items()} == {
        7: 0.5,
        33: 0,
        9: 0,
    }
    assert by_cap[7].shared == by_cap[33].shared == by_cap[7].head > 50
    assert by_cap[9].tokens == worker.tokenizer.encode("raw")
    assert "`tools` in 1 requests" in corpus.notes[0]
    assert "1 of the 4 sampled prompts do not fit" in corpus.notes[1]


def test_the_sample_is_seeded_spread_and_small(tmp_path):
    rows = ({"prompt": f"{i} " + "x" * 1000, "category": "ab"[i < 5000]} for i in range(20_000))
    path = save(tmp_path, "big.jsonl", lines(rows))
    sample_prompts(PACKAGED, 0)
    tracemalloc.start()
    sample = sample_prompts(path, 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert (sample.requests, Counter(item.category for item in sample.items[:24])) == (
        20_000,
        {"a": 18, "b": 6},
    )
    assert max(int(item.content.split()[0]) for item in sample.items[:24]) > 15_000
    assert sample_prompts(PACKAGED, 1) == sample_prompts(PACKAGED, 1) != sample_prompts(PACKAGED, 2)


def test_the_packaged_prompts_are_varied():
    described = describe_workload(PACKAGED)
    assert described["requests"] >= 48
    assert set(described["categories"]) == {"chat", "code", "extraction", "summaries", "maths"}


AZURE = "TIMESTAMP,ContextTokens,GeneratedTokens\n"
BURST = "Timestamp,Model,Request tokens,Response tokens,Total tokens,Log Type\n"
TRACES = {
    "scientific.csv": "timestamp,input_tokens,output_tokens\n0,1.20E+03,7\n2.5,3e1,9\n",
    "azure.csv": AZURE + "2023-11-16 23:59:59.0000000,1200,7\n2023-11-17 00:00:01.5000000,30,9\n",
    "german.csv": "Export\n"
    + AZURE.replace(",", ";")
    + "16.11.2023 23:59:59,0;1.200;7\n17.11.2023 00:00:01,5;30;9\n",
    "american.csv": AZURE + '11/16/2023 23:59:59.0,"1,200",7\n11/17/2023 00:00:01.5,30,9.0\n',
    "burst.csv": BURST
    + "7.5,GPT-4,30,9,39,API log\n5,ChatGPT,1200,7,1207,API log\n6,GPT-4,8,0,8,API log\n",
    "mooncake.jsonl": lines(
        {"timestamp": t, "input_length": i, "output_length": o}
        for t, i, o in ((0, 1200, 7), (2500, 30, 9))
    ),
}


@pytest.mark.parametrize("name", TRACES)
def test_every_trace_format_gives_the_same_requests(name, tmp_path):
    trace = read_trace(save(tmp_path, name, TRACES[name]))
    assert [x.tolist() for x in (trace.seconds, trace.input_tokens, trace.output_tokens)] == [
        [0, 2.5],
        [1200, 30],
        [7, 9],
    ]
    assert trace.failed == (name == "burst.csv")


def test_a_timestamp_that_is_no_number_is_named(tmp_path):
    with pytest.raises(UserError, match="timestamp `nan`"):
        read_trace(save(tmp_path, "t.jsonl", '{"timestamp": NaN}\n{"timestamp": 1}'))


def test_a_trace_keeps_its_times_lengths_and_shared_prefixes(tmp_path):
    rows = [
        (0, 1500, [1, 2, 3]),
        (1000, 1500, [1, 2, 4]),
        (2000, 99999, [9]),
        (3000, 1500, [5, 6, 7]),
    ]
    keys = "timestamp", "input_length", "hash_ids"
    content = lines(dict(zip(keys, row, strict=True), output_length=200) for row in rows)
    path = str(save(tmp_path, "m.jsonl", content))
    predictor = world(workload={"trace": path, "time_scale": 100, "length_scale": 0.5})
    window = predictor.windows(Load("trace", path))[0]
    assert [(job.arrival, len(job.tokens)) for job in window.jobs] == [
        (0, 750),
        (100, 750),
        (300, 750),
    ]
    run = predictor.simulator.run(predictor.base, window)
    assert ([served.tokens for served in run.served], run.counters.cached_tokens) == (
        [100] * 3,
        512,
    )
    notes = trace_notes(predictor.study.workload, predictor.simulator.record.prompts, 4096)
    assert "1 of the 4 requests" in notes[0]


@pytest.mark.parametrize(("burstiness", "variation"), [(1, 1), (0.25, 2)])
def test_random_arrivals_have_their_rate_and_burstiness(burstiness, variation):
    prompts = world().simulator.record.prompts
    window = make_window(
        Load("rate", 4), Workload(burstiness=burstiness), prompts, 4096, 4000, 0, 0
    )
    gaps = np.diff([job.arrival for job in window.jobs])
    assert (gaps.mean(), gaps.std() / gaps.mean()) == pytest.approx((0.25, variation), rel=0.06)


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("", "no prompts and no requests"), (",tokens\n0,5", "line 2: it has no `t")],
)
def test_a_broken_trace_is_not_blamed_for_lacking_prompts(rows, cause, tmp_path):
    (tmp_path / "t.csv").write_text(f"timestamp,ContextTokens\n{rows}")
    with pytest.raises(UserError, match=cause):
        describe_workload(tmp_path / "t.csv")
