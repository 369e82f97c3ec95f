"""These functions write files whole, so that neither a reader nor a crash sees half of one."""

import io
import os
from pathlib import Path
from typing import Any

from runtime.errors import UserError
from runtime.settings import write_yaml


def replace_file(path: Path, content: bytes, private: bool = False) -> None:
    partial = path.with_name(f".{path.name}.partial")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            if private:
                partial.chmod(0o600)
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        if partial.is_file() or partial.is_symlink():
            partial.unlink()
        raise UserError(
            f"Cannot write {path}: {error.strerror}. Nothing saved earlier is lost; put that right "
            "and run the same command."
        ) from error


def commented(text: str) -> str:
    """Return `text` as comment lines for YAML or a shell, whatever it holds."""
    lines = ("".join(filter(str.isprintable, line)) for line in text.splitlines())
    return "".join(f"# {line}\n" for line in lines)


def yaml_text(data: Any, comment: str = "") -> str:
    text = io.StringIO()
    text.write(commented(comment))
    write_yaml(data, text)
    return text.getvalue()
