"""`tuner serve` serves a config over the OpenAI API."""

import gc
import logging
from pathlib import Path

from runtime.config import EngineConfig
from runtime.errors import UserError
from runtime.ports import bind, is_loopback


def serve_config(path: Path, host: str, port: int, api_key: str | None, name: str | None) -> None:
    if not api_key and not is_loopback(host):
        raise UserError(f"Serving on {host} needs an API key; set TUNER_API_KEY.")
    EngineConfig.load(path).require_faithful(path)
    with bind(host, port) as bound:
        gc.disable()  # Importing and loading make no garbage. `serve` turns collection on again.
        from runtime.server.process import serve

        logging.basicConfig(format="%(asctime)s %(message)s")
        logging.getLogger("runtime").setLevel(logging.INFO)
        serve(path, bound, api_key, name)
