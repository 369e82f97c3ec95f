"""A server with vLLM's command line, file, API and metric names, and our runtime behind them.

Its `fault` option makes a launch with a draft model `crash`, `hang`, stay `idle` or `lie`. Four
variables change it from outside its file: STAND_IN_FAULT, STAND_IN_VERSION, STAND_IN_SLOWDOWN, and
STAND_IN_BUSY, which names a file that fails one launch.
"""

import argparse
import asyncio
import os
import time
from pathlib import Path

import uvicorn
from fastapi import Request
from fastapi.responses import PlainTextResponse
from ruamel.yaml import YAML


def our_config(options):
    from runtime import EngineConfig

    config = EngineConfig(target=options["model"], dtype="float32", memory="16MiB", max_batch=16)
    config = config.replace(prefill_chunk=options.get("max-num-batched-tokens", 256))
    speculation = options.get("speculative-config")
    if not speculation or options.get("fault") == "idle":
        return config
    k = speculation["num_speculative_tokens"]
    ranges = speculation.get("num_speculative_tokens_per_batch_size", [[1, 1, k]])
    config = config.replace(draft=speculation.get("model", "ngram"), k={r[0]: r[2] for r in ranges})
    if options.get("fault") == "lie":
        config = config.replace(verification="synthetic", synthetic_acceptance=[1] * k)
    return config


async def serve(options, host, port):
    from prometheus_client import generate_latest

    from runtime.async_engine import AsyncEngine
    from runtime.server.app import create_app

    async with AsyncEngine(our_config(options)) as served:
        app, engine = create_app(served, options.get("api-key"), None), served.engine
        # A weight pass that takes this long makes drafting pay, as it does on a real model.
        seconds = options.get("step-seconds", 0) * float(os.environ.get("STAND_IN_SLOWDOWN", 1))
        engine.scheduler.on_step.append(lambda *_: time.sleep(seconds))
        ours = app.router.routes[:]
        app.router.routes.clear()

        @app.get("/version")
        def version():
            return {"version": os.environ.get("STAND_IN_VERSION", "0.32.0")}

        @app.get("/v1/models")
        def models():
            return {"data": [{"id": options["model"], "max_model_len": 1000}]}

        @app.get("/metrics")
        def metrics():
            page = generate_latest(engine.metrics.registry).decode().replace("specdec_", "vllm:")
            cache = 'vllm:cache_config_info{block_size="16",num_gpu_blocks="500"} 1.0\n'
            return PlainTextResponse(page + cache)

        @app.post("/tokenize")
        async def tokenize(request: Request):
            body = await request.json()
            return {"tokens": engine.encode(body.get("messages") or body["prompt"])}

        app.router.routes += ours
        print(f"max_num_batched_tokens={engine.config.prefill_chunk}", options, flush=True)
        await uvicorn.Server(uvicorn.Config(app, host, port, log_level="error")).serve()


if __name__ == "__main__":
    os.environ["OMP_NUM_THREADS"] = "1"  # the client needs a core too
    parser = argparse.ArgumentParser()
    for name in ("command", "--config", "--host", "--port"):
        parser.add_argument(name)
    arguments = parser.parse_args()
    options = YAML(typ="safe").load(Path(arguments.config))
    options = {key.replace("_", "-"): value for key, value in options.items()}
    options.setdefault("fault", os.environ.get("STAND_IN_FAULT"))
    if (busy := Path(os.environ.get("STAND_IN_BUSY", ""))).is_file():
        busy.unlink()
        raise OSError("the port is taken")
    if "model" in options.get("speculative-config", {}):
        if options.get("fault") == "crash":
            raise MemoryError("no room for the draft")
        if options.get("fault") == "hang":
            time.sleep(3600)
    asyncio.run(serve(options, arguments.host, int(arguments.port)))
