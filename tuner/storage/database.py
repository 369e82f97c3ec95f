"""A study's trials are kept in SQLite in its folder, or on the PostgreSQL server that it names.

The folder holds the server's address and never its password. That stays in the study file, or with
libpq (PGPASSWORD, ~/.pgpass).
"""

import sqlite3
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from sqlalchemy import URL, NullPool, create_engine, make_url
from sqlalchemy.exc import ArgumentError, DBAPIError

from runtime.errors import UserError
from tuner.config.study import Study
from tuner.storage.folder import StudyFolder, study_file

_FORM = (
    "`storage` must be a URL like postgresql://USER:PASSWORD@HOST/DATABASE, with any @ or / in the "
    "password written as %40 or %2F."
)
_PASSING = {
    getattr(sqlite3, f"SQLITE_{name}")
    for name in ("BUSY", "LOCKED", "FULL", "IOERR", "READONLY", "CANTOPEN", "PERM", "NOMEM")
}


@dataclass
class _Pointer:
    address: str
    study_file: str | None


def server_url(text: str) -> URL:
    try:
        url = make_url(text.strip())
    except (ArgumentError, ValueError):
        raise UserError(_FORM) from None  # the cause would quote the password
    known = url.get_backend_name().lower() in ("postgresql", "postgres")
    if not known or "@" in f"{url.host}{url.database}":
        raise UserError(_FORM)
    return url.set(drivername="postgresql+psycopg", query={"connect_timeout": "10", **url.query})


def sqlite_url(path: Path) -> URL:
    return URL.create("sqlite", database=str(path.resolve()))


def public(url: URL) -> str:
    if url.drivername == "sqlite":
        return url.database or ""
    secrets = [key for key in url.query if "password" in key]
    return url.difference_update_query(secrets)._replace(password=None).render_as_string()


@contextmanager
def explaining(
    url: URL, verb: str, advice: str = "", also: type[Exception] = DBAPIError
) -> Iterator[None]:
    try:
        yield
    except (DBAPIError, also) as error:
        cause = getattr(error.__cause__, "orig", None) or getattr(error, "orig", error)
        reason = str(cause).strip().partition("\n")[0].rstrip(".")
        if url.drivername == "sqlite" and not _is_passing(cause):
            raise _damaged(url) from None
        raise UserError(f"Cannot {verb} {public(url)}: {reason}.{advice}") from None
    except ModuleNotFoundError as error:
        raise UserError(
            "`storage` needs a driver: in specdec-tuner's folder, run pip install '.[postgres]'"
        ) from error


@contextmanager
def checking_contents(url: URL) -> Iterator[None]:
    """Report the database as damaged if its trials cannot be made sense of."""
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, AssertionError):
        raise _damaged(url) from None
    except RuntimeError as error:  # Optuna does not know the version of its tables.
        reason = " ".join(str(error).split())
        raise UserError(
            f"Cannot use {public(url)}: {reason} If it is damaged, delete it."
        ) from None


def _is_passing(cause: object) -> bool:
    """Say whether SQLite failed for want of room, a lock or a permission, not over its contents."""
    code = getattr(cause, "sqlite_errorcode", sqlite3.SQLITE_ERROR) & 0xFF
    return code in _PASSING


def _damaged(url: URL) -> UserError:
    what = "it" if url.drivername == "sqlite" else "this study from it"
    return UserError(
        f"{public(url)} is damaged. Delete {what} and run the study again: only the search is "
        "repeated, as records and measurements are kept elsewhere."
    )


def require_server(url: URL) -> None:
    with explaining(url, "reach"):
        create_engine(url, poolclass=NullPool).connect().close()


def pointer_file(study: str) -> str:
    return study_file(study, "storage.json")


def remember(folder: StudyFolder, study: str, url: URL | None, source: str | None) -> None:
    """Note in the folder where the trials are, for whatever reads it later."""
    path = pointer_file(study)
    if url:
        folder.write(path, _Pointer, _Pointer(public(url), source))
    else:
        (folder.path / path).unlink(missing_ok=True)


def stored_url(folder: StudyFolder, study: str) -> URL | None:
    """Return where the trials are, or None if nothing is stored yet."""
    if not (pointer := folder.read(pointer_file(study), _Pointer)):
        return sqlite_url(folder.database) if folder.database.is_file() else None
    with suppress(UserError):
        given = Study.load(Path(pointer.study_file or "")).storage
        if given and public(url := server_url(given.get_secret_value())) == pointer.address:
            return url
    return server_url(pointer.address)
