import asyncio
import json
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import httpx
import openai
import pytest
import uvicorn

from experiments.benchmarks.servers import wait_until_up
from experiments.benchmarks.serving import soak
from runtime import AsyncEngine, Engine, SamplingParams
from runtime.errors import OverloadError
from runtime.ports import bind, free_port
from runtime.server.app import MAX_BODY_BYTES, create_app
from tests.helpers import GREEDY, eventually
from tuner.storage.files import yaml_text

CHAT = [{"role": "user", "content": "Hello there"}]
LONG = {"prompt": "x", "max_tokens": 1000, "ignore_eos": True, "temperature": 0}


@contextmanager
def running(engine, api_key=None, **limits):
    served, bound = AsyncEngine(engine, **limits), bind("127.0.0.1", 0)
    server = uvicorn.Server(uvicorn.Config(create_app(served, api_key, "toy"), log_level="warning"))
    thread = threading.Thread(target=server.run, args=([bound],))
    thread.start()
    eventually(lambda: server.started)
    try:
        yield f"http://127.0.0.1:{bound.getsockname()[1]}"
    finally:
        server.should_exit = True
        thread.join()
        asyncio.run(served.close())


@pytest.fixture(scope="module")
def engine(base, toys):
    return Engine(base.replace(draft=toys.draft))


@pytest.fixture(scope="module")
def url(engine):
    with running(engine) as address:
        yield address


@pytest.fixture(scope="module")
def client(url):
    return openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)


def test_chat_matches_the_engine_without_speculation(client, engine_with):
    (wanted,) = engine_with().generate([CHAT], SamplingParams(seed=4, top_k=9, max_tokens=30))
    asked = {"model": "toy", "messages": CHAT, "seed": 4, "extra_body": {"top_k": 9}}
    reply = client.chat.completions.create(**asked, max_completion_tokens=30)
    (choice,), usage = reply.choices, reply.usage
    assert (choice.message.content, choice.finish_reason) == (wanted.text, wanted.finish_reason)
    assert (usage.prompt_tokens, usage.completion_tokens) == (
        wanted.prompt_tokens,
        len(wanted.tokens),
    )
    assert 0 < usage.accepted_tokens == choice.speculation["accepted_tokens"] <= usage.draft_tokens

    options = {"max_tokens": 30, "stream": True, "stream_options": {"include_usage": True}}
    *chunks, last = client.chat.completions.create(**asked, **options)
    assert len(chunks) > 1
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == wanted.text
    assert (last.choices, last.usage.completion_tokens) == ([], len(wanted.tokens))
    assert [model.id for model in client.models.list()] == ["toy"]


def test_completions_take_text_or_ids_many_prompts_and_n(client, engine):
    asked = {"model": "toy", "seed": 7, "extra_body": {"ignore_eos": True}}
    reply = client.completions.create(prompt=["ab", "cde"], n=2, **asked)
    assert [choice.index for choice in reply.choices] == [0, 1, 2, 3]
    assert len({choice.text for choice in reply.choices}) == 4
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (5, 4 * 16)
    by_ids = client.completions.create(prompt=engine.encode("cde"), **asked)
    assert by_ids.choices[0].text == reply.choices[2].text


def test_every_parameter_reaches_the_engine(url, engine_with):
    params = {"seed": 1, "temperature": 1.4, "top_k": 40, "top_p": 0.95, "min_p": 0.01}
    params |= {"presence_penalty": 0.5, "frequency_penalty": 0.5, "repetition_penalty": 1.2}
    params |= {"logit_bias": {"64": 5}, "stop": "aa", "stop_token_ids": [3], "min_tokens": 4}
    params |= {"max_tokens": 200, "ignore_eos": True, "logprobs": 2}
    (wanted,) = engine_with().generate(["hi"], SamplingParams(**params, sampling_mask=True))
    extras = {"prompt": "hi", "return_token_ids": True, "return_sampling_mask": True}
    (choice,) = httpx.post(f"{url}/v1/completions", json=params | extras).json()["choices"]
    assert (choice["token_ids"], choice["text"]) == (wanted.tokens, wanted.text)
    assert choice["sampling_mask"] == [report.mask for report in wanted.reports]
    assert choice["logprobs"]["ranks"] == [report.rank for report in wanted.reports]
    scores = [report.score for report in wanted.reports]
    assert choice["logprobs"]["token_logprobs"] == pytest.approx(scores, abs=1e-4)


def test_chat_logprobs_carry_the_answers_bytes(client):
    asked = {"logprobs": True, "top_logprobs": 3, "temperature": 0, "max_tokens": 12}
    extra = {"logprobs_mode": "processed_logprobs", "logit_bias": {256: -100, 257: -100}}
    (choice,) = client.chat.completions.create(
        model="toy", messages=CHAT, **asked, extra_body=extra
    ).choices
    entries = choice.logprobs.content
    assert (
        bytes(b for entry in entries for b in entry.bytes).decode(errors="replace")
        == choice.message.content
    )
    assert all(entry.logprob == entry.top_logprobs[0].logprob < 0 for entry in entries)


@pytest.mark.parametrize(
    ("change", "param"),
    [
        ({"response_format": {"type": "json_object"}}, "response_format"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"echo": True}, "echo"),
        ({"best_of": 3}, "best_of"),
        ({"tempreature": 1}, "tempreature"),
        ({"temperature": -1}, "temperature"),
        ({"top_p": 0}, "top_p"),
        ({"n": 129}, "n"),
        ({"max_tokens": 5000}, "max_tokens"),
        ({"max_tokens": 3, "max_completion_tokens": 4}, "max_tokens"),
        ({"logit_bias": {"999": 1}}, "logit_bias"),
        ({"stop_token_ids": [999]}, "stop_token_ids"),
        ({"stop": [""]}, "stop"),
        ({"logprobs": 21}, "logprobs"),
        ({"prompt": [1, -5]}, "prompt"),
        ({"prompt": [10**30]}, "prompt"),
        ({"prompt": ""}, "prompt"),
        ({"prompt": {"a": 1}}, "prompt"),
        ({"prompt": "x" * 1024}, "prompt"),
        ({"prompt": "x" * 3_000_000}, "prompt"),
    ],
    ids=lambda value: str(value)[:30],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_honoured_is_a_400_naming_it(change, param, stream, url):
    reply = httpx.post(f"{url}/v1/completions", json={"prompt": "hi", "stream": stream} | change)
    assert (reply.status_code, reply.json()["error"]["param"]) == (400, param)


@pytest.mark.parametrize(
    ("body", "status"),
    [
        (b"{", 400),
        (b"[]", 400),
        (b"[" * 100_000, 400),
        (b'{"messages": [{"role": "user", "content": "\\ud800"}]}', 400),
        (b'{"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}', 400),
        (b'{"messages": [{"role": "user", "content": "a"}], "temperature": NaN}', 400),
        (b'{"messages": [{"role": "user", "content": "a"}], "model": "other"}', 404),
        (b" " * (MAX_BODY_BYTES + 1), 413),
        ([b" " * 2**20] * 5, 413),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_bad_bodies(body, status, url):
    content = iter(body) if isinstance(body, list) else body
    reply = httpx.post(f"{url}/v1/chat/completions", content=content)
    assert (reply.status_code, reply.json()["error"]["code"]) == (status, status)


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_disconnects_frees_its_blocks(stream, url, engine):
    scheduler, body = engine.scheduler, json.dumps(LONG | {"stream": stream, "n": 8})
    with socket.create_connection(("127.0.0.1", int(url.rpartition(":")[2]))) as connection:
        head = f"POST /v1/completions HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(body)}"
        connection.sendall(f"{head}\r\n\r\n{body}".encode())
        requests = eventually(lambda: list(scheduler.running))
    eventually(lambda: not scheduler.busy and requests[0].finish_reason)
    assert requests[0].finish_reason == "abort"
    assert scheduler.target_pool.used == scheduler.draft_pool.used == 0


def test_a_full_queue_is_a_429_and_a_key_is_demanded(base):
    with running(Engine(base), api_key="sesame", max_waiting=3) as url:
        key = {"Authorization": "Bearer sesame"}
        for stream in (False, True):
            reply = httpx.post(
                f"{url}/v1/completions", json=LONG | {"n": 4, "stream": stream}, headers=key
            )
            assert (reply.status_code, reply.headers["retry-after"]) == (429, "1")
        assert httpx.post(
            f"{url}/v1/completions", json={"prompt": "a", "n": 3}, headers=key
        ).is_success
        statuses = [
            httpx.get(url + path).status_code for path in ("/v1/models", "/metrics", "/health")
        ]
        assert statuses == [401, 401, 200]
        assert "specdec_generation_tokens_total" in httpx.get(f"{url}/metrics", headers=key).text


@pytest.mark.parametrize(
    "header", [{"Host": "rebound.example"}, {"Origin": "https://page.example"}]
)
def test_without_a_key_web_pages_are_kept_out(header, url):
    assert httpx.get(f"{url}/v1/models", headers=header).status_code == 403


def test_the_async_api_streams_and_drops_a_reader_that_never_reads(base, engine_with):
    (wanted,) = engine_with().generate([CHAT], GREEDY)

    async def use():
        async with AsyncEngine(base, max_unread_tokens=50) as served:
            assert (await served.generate(CHAT, GREEDY)).text == wanted.text
            assert "".join([part.text async for part in served.stream(CHAT, GREEDY)]) == wanted.text
            stalled = served.stream("x", GREEDY.replace(max_tokens=900, ignore_eos=True))
            await anext(stalled)
            await asyncio.to_thread(eventually, lambda: not served.engine.scheduler.busy)
            with pytest.raises(OverloadError, match="unread"):
                _ = [part async for part in stalled]

    asyncio.run(use())


def test_the_command_reloads_on_sighup_and_drains_on_sigterm(
    base, toys, tuner, tmp_path, engine_with
):
    path, port = tmp_path / "tuned.yaml", free_port()
    path.write_text(yaml_text(base.as_dict()))
    url, process = f"http://127.0.0.1:{port}", tuner("serve", path, "--port", port)
    (wanted,) = engine_with().generate(["x"], GREEDY.replace(max_tokens=1000, ignore_eos=True))

    def ask():
        return httpx.post(f"{url}/v1/completions", json=LONG | {"n": 4}, timeout=120).json()

    def once_busy(number):
        eventually(
            lambda: (
                'running{model_name="' + toys.target + '"} 4' in httpx.get(f"{url}/metrics").text
            )
        )
        process.send_signal(number)

    try:
        wait_until_up(f"{url}/health", process)
        assert "Serving" in process.stdout.readline()
        with ThreadPoolExecutor() as pool:
            replies = []
            for text, said in [
                ("target: [", "Kept the running config"),
                (yaml_text(base.replace(draft=toys.draft, memory="12MiB").as_dict()), "Reloaded"),
            ]:
                path.write_text(text)
                reply = pool.submit(ask)
                once_busy(signal.SIGHUP)
                assert said in process.stdout.readline()
                replies.append(reply.result())
            reply = pool.submit(ask)
            once_busy(signal.SIGTERM)
            replies.append(reply.result())
        assert all(choice["text"] == wanted.text for r in replies for choice in r["choices"])
        assert (replies[0]["usage"]["draft_tokens"], replies[2]["usage"]["draft_tokens"] > 0) == (
            0,
            True,
        )
        assert process.wait(60) == 0
    finally:
        process.kill()


def test_the_command_refuses_before_it_loads(base, tuner, tmp_path):
    path = tmp_path / "tuned.yaml"
    path.write_text("target: nowhere/nothing")
    assert "needs an API key" in tuner("serve", path, "--host", "0.0.0.0").communicate()[0]
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert (
            "another port"
            in tuner("serve", path, "--port", taken.getsockname()[1]).communicate()[0]
        )
    path.write_text("{target: m, verification: synthetic, k: 1, synthetic_acceptance: [0.5]}")
    assert "only for timing" in tuner("serve", path).communicate()[0]


def test_a_short_soak_loses_no_request_and_leaks_no_block(tmp_path):
    report = soak(tmp_path, total=300)
    assert set(report["outcomes"]) == {"whole, right", "streamed, right", "disconnect", "refused"}
    assert (report["tracebacks"], report["reloads"] > 0) == (0, True)
    assert list(report["left at the end"].values()) == [0] * 4
