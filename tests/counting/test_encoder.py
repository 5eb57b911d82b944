import random
from array import array

import pytest
from tokenizers import AddedToken, Tokenizer, models, pre_tokenizers, trainers

from kvgate.counting import encoder as encoder_module
from kvgate.counting.encoder import Encoder
from kvgate.counting.pieces import PieceCache
from kvgate.counting.probes import AWKWARD_TEXTS
from kvgate.counting.slices import slices
from tests.counting.tiny import END, START, tiny_backend

CHATS = [f"{START}user\nhello{END}\n{START}assistant\n"]


def with_token(token):
    backend = tiny_backend()
    backend.add_tokens([token])
    return backend


def with_first_word_marked():
    backend = tiny_backend()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(replacement="_", prepend_scheme="first")
    return backend


def slow_ids(backend, text, special=False):
    return array("I", backend.encode(text, add_special_tokens=special).ids).tobytes()


@pytest.mark.parametrize(
    ("make_backend", "has_cache"),
    [
        (tiny_backend, True),
        (lambda: tiny_backend(rstrip=True), True),
        (with_first_word_marked, True),
        (lambda: tiny_backend(lstrip=True), False),
        (lambda: tiny_backend(single_word=True), False),
        (lambda: with_token(AddedToken("word<|im", normalized=False)), False),
    ],
    ids=["plain", "rstrip", "metaspace", "lstrip", "single word", "overlap"],
)
def test_ids_equal_the_tokenizers_whichever_fast_paths_are_on(make_backend, has_cache):
    backend = make_backend()
    encoder = Encoder(backend, AWKWARD_TEXTS, CHATS)
    assert ("piece cache" in encoder.fast_paths) is has_cache
    rng = random.Random(1)
    for _ in range(300):
        text = "".join(rng.choices([*AWKWARD_TEXTS, *[START, END, "word"] * 3], k=6))
        special = rng.random() < 0.5
        assert encoder.encode(text, add_special_tokens=special) == slow_ids(backend, text, special)


def with_merges_across_words():
    backend = Tokenizer(models.BPE())
    backend.train_from_iterator(AWKWARD_TEXTS, trainers.BpeTrainer(show_progress=False))
    return backend


@pytest.mark.parametrize(
    ("make_backend", "is_sliced"),
    [
        (tiny_backend, True),
        (with_first_word_marked, True),
        (with_merges_across_words, False),
        (lambda: with_token(AddedToken("hello world", normalized=False)), False),
    ],
    ids=["plain", "metaspace", "merges across words", "token with a space"],
)
def test_a_huge_text_is_encoded_in_slices_where_that_is_exact(make_backend, is_sliced, monkeypatch):
    backend = make_backend()
    encoder = Encoder(backend, AWKWARD_TEXTS, chats=[])
    sizes = []

    def recording_slices(*arguments):
        for text in slices(*arguments):
            sizes.append(len(text))
            yield text

    monkeypatch.setattr(encoder_module, "slices", recording_slices)
    monkeypatch.setattr(encoder_module, "SLICE_CHARS", 500)
    text = "hello world, one of the things. " * 300
    assert encoder.encode(text, add_special_tokens=False) == slow_ids(backend, text)
    assert (0 < max(sizes, default=0) < 550) is is_sliced


def test_a_fast_encoder_that_is_wrong_once_is_not_used(monkeypatch):
    backend = tiny_backend()
    monkeypatch.setattr(
        encoder_module,
        "_load_fastokens",
        lambda _: lambda text: slow_ids(backend, text.strip("\t ")),
    )
    assert not Encoder(backend, AWKWARD_TEXTS, CHATS).is_fast


def test_a_fast_encoder_that_raises_is_passed_over_for_that_text(monkeypatch):
    backend = tiny_backend()

    def fast(text):
        if "\x04" in text:
            raise ValueError("unknown byte")
        return slow_ids(backend, text)

    monkeypatch.setattr(encoder_module, "_load_fastokens", lambda _: fast)
    encoder = Encoder(backend, AWKWARD_TEXTS, CHATS)
    assert encoder.is_fast
    with pytest.raises(ValueError, match="unknown byte"):
        encoder.encode("a\x04", add_special_tokens=False, quickly=True)
    assert encoder.encode("a\x04", add_special_tokens=False) == slow_ids(backend, "a\x04")


@pytest.mark.parametrize(("num_words", "is_cached"), [(100, False), (5000, True)])
def test_with_a_fast_encoder_only_a_long_prompt_is_kept(monkeypatch, num_words, is_cached):
    backend, encoded = tiny_backend(), []

    def fast(text):
        encoded.append(text)
        return slow_ids(backend, text)

    monkeypatch.setattr(encoder_module, "_load_fastokens", lambda _: fast)
    encoder = Encoder(backend, AWKWARD_TEXTS, CHATS)
    text = START + "word " * num_words
    for _ in range(2):
        encoded.clear()
        ids = encoder.encode(text, add_special_tokens=False, quickly=True)
        assert ids == slow_ids(backend, text)
    assert (not encoded) is is_cached


def test_a_conversation_pays_for_its_new_turn_only_and_the_cache_stays_bounded():
    cache = PieceCache("|", max_bytes=10_000)
    encoded = []

    def encode(piece):
        encoded.append(piece)
        return piece.encode()

    for turn in range(1000):
        assert cache.encode(f"|system|turn {turn}", encode) == f"|system|turn {turn}".encode()
        assert 0 < cache.num_bytes <= 10_000
    cache.encode("|" + "huge" * 1000, encode)
    cache.encode("|system|turn 0", encode)
    assert (encoded.count("|system"), encoded.count("|turn 0")) == (1, 2)


def test_pieces_with_the_same_hash_keep_their_own_ids(monkeypatch):
    monkeypatch.setattr("kvgate.counting.pieces.xxh3_64_intdigest", lambda _: 0)
    assert PieceCache("|").encode("a|b|a|c", str.encode) == b"a|b|a|c"
