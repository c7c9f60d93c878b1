import pytest

from bridge.legs.languages import backchannels_of
from bridge.legs.words import has_words, is_backchannel, words_of

ENGLISH = backchannels_of(None)


def only_listens(text, backchannels=ENGLISH):
    return is_backchannel(words_of(text), backchannels, is_whole=True)


@pytest.mark.parametrize(
    "text",
    [
        *("Mm-hmm.", "Mhm", "mmhmm", "Mm hmm", "Hmmm…", "Uh-huh.", "Uh huh", "'Kay.", "O.K."),
        *("Okay, okay, okay.", "Yeah, yeah.", "Oh, right.", "That\u2019s right!", "[laughs] Yeah"),
    ],
)
def test_backchannels_in_any_spelling(text):
    assert only_listens(text)


@pytest.mark.parametrize(
    "text",
    ["No", "Mm-mm", "Uh-uh", "Uh-oh", "Huh?", "Yes, but", "All", "I", "7", "Right now", "ok " * 99],
)
def test_anything_else_is_a_turn(text):
    assert not only_listens(text)


@pytest.mark.parametrize(
    ("text", "listed"),
    [("Si\u0301, sí.", "sí"), ("はい、はい。", "はい"), ("ДА", "да"), ("हाँ", "हाँ")],
)
def test_other_languages(text, listed):
    assert only_listens(text, (listed,)) and not only_listens("Okay", (listed,))


@pytest.mark.parametrize("text", ["", " ", "...", "-", "♪ ♪", "[Music]", "(dog barks)", "<noise>"])
def test_notes_on_a_sound_are_no_words(text):
    assert not has_words(text) and words_of(text) == []
