import pytest
from hypothesis import given
from hypothesis import strategies as st

from inflight_postprocessing import TextStream, decode
from inflight_preprocessing import encode, load_tokenizer
from vocabularies import TOKENIZERS


@pytest.fixture(scope="module", params=[*TOKENIZERS, "openai-community/gpt2"])
def tokenizer(request, tmp_path_factory):
    make = TOKENIZERS.get(request.param)
    return load_tokenizer(make(tmp_path_factory.mktemp("tokenizer")) if make else request.param)


def ids_of(tokenizer, text):
    return encode(tokenizer, [text], add_special_tokens=False)[0]


def continuation(tokenizer, prompt, text):
    """The ids of `prompt`, and those that `text` adds to it."""
    head, whole = ids_of(tokenizer, prompt), ids_of(tokenizer, prompt + text)
    assert whole[: len(head)] == head
    return head, whole[len(head) :]


def chunks(stream, ids):
    return [*(stream.push([token]) for token in ids), stream.flush()]


@given(text=st.text())
def test_valid_text_decodes_as_the_tokenizer_does(tokenizer, text):
    ids = ids_of(tokenizer, text)
    assert "".join(chunks(TextStream(tokenizer, []), ids)) == decode(tokenizer, ids) == tokenizer.decode(ids)


@given(
    prompt=st.lists(st.integers(0, 400), max_size=3),
    groups=st.lists(st.lists(st.integers(0, 400), max_size=4)),
    stop=st.lists(st.sampled_from(["e", " t", "he", "</s>", "\ufffd\ufffd", ""]), max_size=3),
    skip=st.booleans(),
)
def test_any_split_gives_the_same_text_also_across_processes(tokenizer, prompt, groups, stop, skip):
    whole = TextStream(tokenizer, prompt, stop, skip)
    expected = whole.push([token for group in groups for token in group]) + whole.flush()
    stream, text = TextStream(tokenizer, prompt, stop, skip), ""
    for group in groups:
        text += stream.push(group)
        state, stream = stream.state, TextStream(tokenizer, [], stop, skip)
        stream.state = state
    assert (text + stream.flush(), stream.stopped) == (expected, whole.stopped)


def test_incomplete_characters_are_held(tokenizer):
    prompt, ids = continuation(tokenizer, "The", "鑫🙂")
    assert list(filter(None, chunks(TextStream(tokenizer, prompt), ids))) == ["鑫", "🙂"]
    assert list(filter(None, chunks(TextStream(tokenizer, prompt), ids[:-1]))) == ["鑫", "\ufffd"]


def test_the_space_after_a_prompt_is_kept(tokenizer):
    prompt, ids = continuation(tokenizer, "The", " quick fox")
    assert TextStream(tokenizer, prompt).push(ids) == " quick fox"


def test_a_prompt_of_special_tokens_starts_the_text(tokenizer):
    special = list(tokenizer.get_added_tokens_decoder())
    assert TextStream(tokenizer, special).push(ids_of(tokenizer, "The fox")) == "The fox"


@pytest.mark.parametrize(
    ("stop", "expected"),
    [
        (["qui"], " qui"),
        (["ck br"], " quick br"),
        (["quick brown", "ick"], " quick"),
        (["\n"], ' quick brown, "鑫\n'),
        ([","], " quick brown,"),
        (['"'], ' quick brown, "'),
        (["鑫"], ' quick brown, "鑫'),
        (["", "The", "e qu"], None),
    ],
)
def test_text_ends_after_the_first_stop_string(tokenizer, stop, expected):
    text = ' quick brown, "鑫\nfox'
    prompt, ids = continuation(tokenizer, "The", text)
    stream = TextStream(tokenizer, prompt, stop)
    assert "".join(chunks(stream, ids)) == (expected or text)
    assert stream.stopped == bool(expected)


@pytest.mark.parametrize("skip", [True, False])
def test_a_special_token_can_be_a_stop_string(tokenizer, skip):
    token, added = max(tokenizer.get_added_tokens_decoder().items())
    prompt, ids = continuation(tokenizer, "The", " fox")
    stream = TextStream(tokenizer, prompt, [added.content], skip)
    assert stream.push([*ids, token, *ids]) == " fox" + ("" if skip else added.content)
    assert stream.stopped


def test_state_does_not_grow_with_the_output(tokenizer):
    stream = TextStream(tokenizer, [], ["never"])
    stream.push(ids_of(tokenizer, "The fox 鑫 " * 500))
    assert len(stream.state.tail) + len(stream.state.held) == len("never") - 1


def test_ids_beyond_the_vocabulary_add_nothing(tokenizer):
    assert decode(tokenizer, [tokenizer.get_vocab_size(), *ids_of(tokenizer, "fox")]) == "fox"
