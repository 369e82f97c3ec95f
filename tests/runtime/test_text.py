import pytest
from hypothesis import given
from hypothesis import strategies as st

from runtime import SamplingParams
from runtime.models.checkpoint import Checkpoint
from runtime.models.tokenizer import Tokenizer
from runtime.proposers.lookup import SharedAnswers, SuffixIndex
from runtime.text import TextStream


@pytest.fixture(scope="module")
def tokenizer(toys):
    return Tokenizer(Checkpoint(toys.target))


@given(
    text=st.text("abé😀 ", max_size=30),
    stop=st.lists(st.text("abé😀", min_size=1, max_size=3), max_size=2),
)
def test_streamed_text_is_the_whole_text_up_to_the_first_stop(tokenizer, text, stop):
    stream = TextStream(
        tokenizer.decode, tokenizer.encode("é?"), SamplingParams(stop=stop), frozenset()
    )
    parts = []
    for token in tokenizer.encode(text):
        if stream(token):
            break
        parts.append(stream.take(finished=False))
    matches = [(text.find(s) + len(s), text.find(s)) for s in stop if s in text]
    assert (
        "".join(parts) + stream.take(finished=True) == text[: min(matches)[1] if matches else None]
    )


def test_shared_answers_are_copied_up_to_their_end():
    answers = SharedAnswers()
    for answer in ([5, 1, 2, 3, 4], [7, 2, 9]):
        answers.add(answer)
    assert [answers.propose(tokens, 5) for tokens in ([8, 1, 2], [7, 2], [3, 4], [8])] == [
        (2, [3, 4]),
        (2, [9]),
        (0, []),
        (0, []),
    ]


def test_lookup_copies_what_followed_the_longest_match():
    assert SuffixIndex().propose([1, 2, 3, 7, 8, 9, 2, 3, 5, 1, 2, 3], 3) == (3, [7, 8, 9])
    assert SuffixIndex().propose([4, 5, 4, 5], 5) == (2, [4, 5, 4, 5, 4])
    assert SuffixIndex().propose([1, 2, 3], 3) == (0, [])


@given(st.lists(st.integers(0, 2), min_size=1, max_size=60), st.integers(1, 5))
def test_a_growing_index_agrees_with_searching_the_text(tokens, stride):
    index = SuffixIndex()
    for length in range(1, len(tokens) + 1, stride):
        text = bytes(tokens[:length])
        match = max(size for size in range(length) if text[length - size :] in text[:-1])
        following = [text[text.find(text[-match:]) + match]] if match else []
        assert index.propose(tokens[:length], 1) == (match, following)
