"""This module reads a command line as options and writes it back, for engines with no config file.

An option is named without its two dashes, or with its one. One with no value is True, one with
several values is a tuple, and one that is repeated is a list.
"""

import re
import shlex
from collections.abc import Iterator

from tuner.engines.adapter import Options

_FLAG = re.compile(r"--?[A-Za-z]")
_BREAKS = "\n;&|<>"
# Quoted text, or one of: a comment, a line's continuation, a redirection's descriptor.
_NOISE = re.compile(r"""('[^']*'|"(?:\\.|[^"\\])*")|(?<!\S)#.*|\\[ \t]*\n|(?<=\s)\d(?=>)""")


class Variable(str):
    """This is shell code of ours that stands for a value. All other text is quoted."""


def parse_command(script: str, program: str) -> Options:
    """Return the flags that `script` gives `program`."""
    bare = _NOISE.sub(lambda match: match[1] or " ", script)
    lexer = shlex.shlex(bare, posix=True, punctuation_chars=_BREAKS)
    lexer.whitespace, lexer.whitespace_split, lexer.commenters = " \t", True, ""
    words = list(lexer)
    starts = (
        index + 1
        for index, word in enumerate(words[:-1])
        if word.endswith(program) and _FLAG.match(words[index + 1])
    )
    start = next(starts, None)
    given: list[list[str]] = []
    for word in words[start:] if start else [word for word in words if word.strip("\n")]:
        if word and not word.strip(_BREAKS):
            break
        if _FLAG.match(word):
            given.append([word.removeprefix("--")])
        elif not given:
            raise ValueError(f"it must hold a `{program}` command, or only its flags")
        elif word != "$@":
            given[-1].append(word)
    options: Options = {}
    for name, *values in given:
        value = tuple(values) if len(values) > 1 else values[0] if values else True
        options.setdefault(name, []).append(value)
    return {name: values if len(values) > 1 else values[0] for name, values in options.items()}


def flag_words(options: Options) -> Iterator[list[str]]:
    """Yield each flag with its values."""
    for name, given in options.items():
        for value in given if isinstance(given, list) else [given]:
            prefix = "--no-" if value is False else "--"
            flag = name if name.startswith("-") else prefix + name
            if isinstance(value, bool):
                yield [flag]
                continue
            values = value if type(value) is tuple else (value,)
            yield [flag, *(each if isinstance(each, str) else str(each) for each in values)]


def quoted(words: list[str]) -> str:
    return " ".join(word if isinstance(word, Variable) else shlex.quote(word) for word in words)
