"""An address to listen on is taken before anything slow starts."""

import ipaddress
import socket

from runtime.errors import UserError


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def free_port() -> int:
    with bind("127.0.0.1", 0) as probe:
        return probe.getsockname()[1]


def bind(host: str, port: int) -> socket.socket:
    """Return a socket that holds the address but does not listen yet, so callers are refused."""
    bound = socket.socket(
        socket.AF_INET6 if ":" in host else socket.AF_INET, proto=socket.IPPROTO_TCP
    )
    bound.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    try:
        bound.bind((host, port))
    except OSError as error:
        bound.close()
        raise UserError(
            f"Cannot use port {port} on {host}: {error.strerror}. Choose another port."
        ) from error
    return bound
