"""Streamlit's own command, with the pages' libraries loaded first so that no visitor waits."""

from importlib import import_module
from pkgutil import iter_modules

from streamlit.web.cli import main

from dashboard import views

for page in iter_modules(views.__path__):
    import_module(f"{views.__name__}.{page.name}")
main(prog_name="streamlit")
