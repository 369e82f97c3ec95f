"""`python -m dashboard FOLDER PORT` starts the dashboard's server."""

import sys
from importlib import import_module
from pathlib import Path
from pkgutil import iter_modules

import streamlit as st
from starlette.middleware import Middleware
from starlette.middleware.trustedhost import TrustedHostMiddleware
from starlette.routing import Route

from dashboard import live, views

SETTINGS = {
    "server.address": "127.0.0.1",
    "server.headless": True,
    "server.fileWatcherType": "none",
    "browser.gatherUsageStats": False,
    "browser.serverAddress": "127.0.0.1",
    "runner.postScriptGC": False,  # a full collection at every redraw would slow a study
    "client.toolbarMode": "viewer",
    "logger.hideWelcomeMessage": True,
    "logger.level": "warning",
}

for page in iter_modules(views.__path__):  # so that no visitor waits for their libraries
    import_module(f"{views.__name__}.{page.name}")
st.App(
    Path(__file__).with_name("app.py"),
    routes=[Route("/live/{topic}", live.answer)],
    # Or any web page could read the study, by pointing a name of its own at loopback.
    middleware=[Middleware(TrustedHostMiddleware, allowed_hosts=["127.0.0.1", "localhost"])],
).run(config=SETTINGS | {"server.port": int(sys.argv[2])})
