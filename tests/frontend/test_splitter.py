"""The splitter finds the regions that a regular expression finds in the whole text, however the text is cut."""

import re

from hypothesis import given
from hypothesis import strategies as st

from tprank.frontend.chat.splitter import Delimiter, Region, Role, Splitter

TAG = Region("tag", (Delimiter.literal("<a>"),), (Delimiter.literal("</a>"),))
RUN = Region("run", (Delimiter.matching("<+!+"),), (Delimiter.literal("."),))
OUTSIDE = Region("outside", closings=(Delimiter.literal("<->"),))
ORACLE = re.compile(r"<a>(?P<tag>.*?)(?:</a>|$)|<+!+(?P<run>.*?)(?:\.|$)|<->|(?P<outside>.)")

pieces = st.lists(st.lists(st.sampled_from(["<a>", "</a>", "<->", *"<>/a-!."]), max_size=4).map("".join), max_size=12)


@given(pieces)
def test_any_cutting_gives_the_whole_texts_regions(pieces):
    text, splitter = "".join(pieces), Splitter((TAG, RUN), OUTSIDE)
    spans = [span for piece in pieces for span in splitter.push(piece)] + splitter.push("", is_last=True)
    found = [(span.region, span.start + at) for span in spans if span.role is Role.TEXT for at in range(len(span.text))]
    matches = (match for match in ORACLE.finditer(text) if match.lastgroup)
    assert found == [(match.lastgroup, at) for match in matches for at in range(*match.span(match.lastgroup))]
    assert "".join(span.text for span in spans) == text


def test_only_what_may_begin_a_delimiter_is_held():
    splitter = Splitter((TAG,), OUTSIDE)
    assert [[span.text for span in splitter.push(piece)] for piece in ("x<", "b <a", ">y</")] == [
        ["x"],
        ["<b "],
        ["<a>", "y"],
    ]


def test_a_prefix_opens_a_region_and_is_no_part_of_it():
    splitter = Splitter((TAG,), OUTSIDE).primed("x<a>y<")
    assert splitter.fork().push("z") == [("tag", Role.TEXT, 0, "z")]
    assert splitter.push("/a>z")[-1] == ("outside", Role.TEXT, 3, "z")
