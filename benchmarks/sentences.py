"""English prose that needs no download: Python's language reference, which comes with the interpreter."""

import random
import re
from pydoc_data.topics import topics


def sentences(count, fewest_words, most_words):
    prose = " ".join(" ".join(topics.values()).split())
    found = {text for text in re.split(r"(?<=[a-z][.?]) (?=[A-Z])", prose) if not re.search(r"[=*+|-]{3}|::=", text)}
    return random.Random(0).sample(
        sorted(text for text in found if fewest_words <= len(text.split()) <= most_words), count
    )
