"""This module decides who may call the server."""

import secrets
from urllib.parse import urlsplit

from fastapi import HTTPException, Request

from runtime.ports import is_loopback


def require_access(request: Request, api_key: str | None) -> None:
    """Refuse a request without the API key, or from a web page if there is no key.

    A page open on this machine could otherwise post across sites, or point a name of its own at
    loopback.
    """
    headers = request.headers
    if api_key:
        scheme, _, given = headers.get("authorization", "").partition(" ")
        if scheme.lower() != "bearer" or not secrets.compare_digest(
            given.encode(), api_key.encode()
        ):
            raise HTTPException(401, "Send the API key as `Authorization: Bearer KEY`.")
        return
    for address in (f"//{headers.get('host', 'localhost')}", headers.get("origin", "//localhost")):
        try:
            local = is_loopback(urlsplit(address).hostname or "")
        except ValueError:
            local = False
        if not local:
            raise HTTPException(403, "Without an API key, only loopback names may be used.")
