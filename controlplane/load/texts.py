"""Texts of a given length, for a model that needs an input when a trace gives only a size."""

from random import Random

# Common words, each a single token in the usual vocabularies.
_VOCABULARY = (
    "the a my our this new last order account payment report team price plan invoice message "
    "search find show send change cancel open close update need want where when why how is was "
    "for from with about before after today week month city office train flight hotel ticket "
    "water light music book paper phone screen door garden river market school doctor"
)
_WORDS = _VOCABULARY.split()
_MARKERS = 2  # The tokens that open and close every text.


def text_of(tokens: int, random: Random) -> str:
    return " ".join(random.choices(_WORDS, k=max(1, tokens - _MARKERS)))
