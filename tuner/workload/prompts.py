"""This module reads what each row of a prompt file asks, and samples the rows in bounded memory."""

import heapq
import random
from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from unicodedata import normalize

from runtime.errors import UserError
from runtime.openai_api import read_call, read_messages
from runtime.params import SamplingParams
from tuner.config.study import Study
from tuner.workload.files import column_key, read_rows

PACKAGED = Path(__file__).with_name("prompts.jsonl")
SAMPLE_SIZE = 2048
_SAMPLE_CHARACTERS = 64 * 2**20
_MAX_CATEGORIES = 64

_TEXT_KEYS = (
    "prompt",
    "prompts",
    "question",
    "instruction",
    "text",
    "input",
    "content",
    "query",
    "",
)
_CHAT_KEYS = ("messages", "conversations", "conversation")
_ROLES = {"human": "user", "gpt": "assistant", "chatgpt": "assistant", "bard": "assistant"}
_ROLES |= {"bing": "assistant", "model": "assistant"}
_PARAMS = {column_key(name): name for name in SamplingParams.model_fields}
_PARAMS |= {"maxcompletiontokens": "max_tokens", "maxnewtokens": "max_tokens"}
_UNREPLAYED = ("logprobs", "logprobs_mode", "sampling_mask")
_COLUMNS = "a `prompt` column (or question, instruction, text, input)"


class Item(NamedTuple):
    content: Any  # text, token ids or messages
    raw: bool  # text to complete as it stands, whatever the study's `chat` says
    category: str
    params: dict[str, Any]  # those that the row sets itself
    ignored: tuple[str, ...] = ()  # fields of a batch request that replay cannot model


@dataclass(frozen=True)
class Sample:
    items: list[Item]  # in an order whose every prefix spreads over the categories
    requests: int
    categories: dict[str, int]
    empty_rows: int
    own_params: dict[str, int]
    ignored: dict[str, int]


def names_prompts(keys: set[str]) -> bool:
    return not keys.isdisjoint(_TEXT_KEYS)


def sample_prompts(path: Path, seed: int) -> Sample:
    """Read the file once, and return a seeded sample in which every row has the same chance."""
    rng = random.Random(seed)
    kept: list[tuple[float, int, int, Item]] = []  # the highest draws, lowest on top
    categories: Counter[str] = Counter()
    own_params: Counter[str] = Counter()
    ignored: Counter[str] = Counter()
    empty = characters = 0
    floor = 0.0
    for index, item in enumerate(_read_items(path)):
        if item is None:
            empty += 1
            continue
        if item.category not in categories and len(categories) >= _MAX_CATEGORIES:
            item = item._replace(category="other")
        categories[item.category] += 1
        if item.params or item.ignored:
            own_params.update(item.params.keys())
            ignored.update(item.ignored)
        if (draw := rng.random()) >= floor:
            size = len(str(item.content))
            heapq.heappush(kept, (draw, index, size, item))
            characters += size
            while len(kept) > SAMPLE_SIZE or (characters > _SAMPLE_CHARACTERS and len(kept) > 1):
                floor, _, size, _ = heapq.heappop(kept)
                characters -= size
    if not kept:
        raise UserError(f"{path} holds no prompts.")
    items = _interleave([item for *_, item in sorted(kept)], categories, rng)
    return Sample(
        items, categories.total(), dict(categories), empty, dict(own_params), dict(ignored)
    )


def _interleave(items: list[Item], counts: Counter[str], rng: random.Random) -> list[Item]:
    """Space each category's items evenly, at a rate that follows its share of the file."""
    turn: dict[str, float] = defaultdict(rng.random)
    places = []
    for item in items:
        places.append(turn[item.category] / counts[item.category])
        turn[item.category] += 1
    return [items[index] for index in sorted(range(len(items)), key=places.__getitem__)]


def _read_items(path: Path) -> Iterator[Item | None]:
    for where, row in read_rows(path, names_prompts, _COLUMNS):
        try:
            yield _batch_item(row) if "body" in row else _item(row)
        except UserError as error:
            raise UserError(f"{path}, {where}: {error}") from error


def _category(row: dict[str, Any]) -> str:
    return normalize("NFKC", str(row.get("category", ""))).strip().lower()[:80] or "all"


def _item(row: dict[str, Any]) -> Item | None:
    """Return what a row asks, or None if its prompt is empty."""
    content = _content(row)
    if not content or (isinstance(content, str) and content.isspace()):
        return None
    params = {_PARAMS[key]: row[key] for key in row.keys() & _PARAMS.keys()}
    if params:
        typed = {
            name: value.replace(",", ".") if isinstance(value, str) and name != "stop" else value
            for name, value in params.items()
            if name not in _UNREPLAYED
        }
        params = SamplingParams.parse(typed, "its settings").model_dump(exclude_unset=True)
    return Item(content, False, _category(row), params)


def _content(row: dict[str, Any]) -> Any:
    for key in _CHAT_KEYS:
        if key in row:
            return _conversation(row[key])
    if "turns" in row:
        # Later turns would need the answers before them, which these files lack.
        text = row["turns"][0] if isinstance(row["turns"], list) and row["turns"] else row["turns"]
    else:
        text = next((row[key] for key in _TEXT_KEYS if key in row), None)
    if text is None and row.keys() <= {"category", "id", *_PARAMS}:
        return None
    if text and isinstance(text, list) and isinstance(text[0], dict):
        return _conversation(text)
    if not isinstance(text, str) and not (
        isinstance(text, list) and all(type(token) is int for token in text)
    ):
        raise UserError(
            "found no prompt. A row needs text under `prompt`, or `messages`, `turns`, "
            f"`conversations` or `body`; this one has {', '.join(list(row)[:8]) or 'no keys'}."
        )
    if "instruction" in row and isinstance(text, str) and row.get("input"):
        text = f"{text}\n\n{row['input']}"
    system = row.get("system") or row.get("systemprompt")
    if text and isinstance(text, str) and isinstance(system, str):
        return [{"role": "system", "content": system}, {"role": "user", "content": text}]
    return text


def _conversation(turns: Any) -> list[dict[str, Any]]:
    """Return chat or ShareGPT turns as messages, up to the last that awaits an answer."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise UserError("a conversation is a list of turns, each with a role and its content.")
    messages = []
    for turn in turns:
        fields = {column_key(key): value for key, value in turn.items()}
        role = str(fields.get("role", fields.get("from"))).strip().lower()
        content = fields.get("content", fields.get("value")) or ""
        messages.append({"role": _ROLES.get(role, role), "content": content})
    while messages and messages[-1]["role"] in ("assistant", "system"):
        messages.pop()
    return messages and read_messages(messages)


def _batch_item(row: dict[str, Any]) -> Item:
    """Return what a line of an OpenAI batch file asks."""
    body = row["body"]
    if not isinstance(body, dict):
        raise UserError("`body` must be a chat or completions request.")
    chat = "messages" in body
    known = {"messages", "prompt", "max_completion_tokens", *SamplingParams.model_fields}
    known -= set(_UNREPLAYED)
    call = read_call({key: value for key, value in body.items() if key in known}, chat)
    params = call.params.model_dump(exclude_unset=True, exclude_none=True, exclude=set(_UNREPLAYED))
    ignored = body.keys() - known - {"model", "user", "stream", "stream_options", "metadata"}
    ignored |= {"prompts after the first"} if len(call.prompts) > 1 else set()
    return Item(call.prompts[0], not chat, _category(row), params, tuple(sorted(ignored)))


def sample_study(study: Study) -> Sample:
    return sample_prompts(Path(study.workload.prompts or PACKAGED), study.seed)
