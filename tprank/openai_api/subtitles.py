"""A transcript's segments as subtitles. No text in them can end a cue, start another, or be taken for markup."""

import html
import re
from collections.abc import Iterable

from tprank.client.results import Segment

_BREAKS = re.compile(r"[\s\x00-\x1f\x7f-\x9f]+")
_IN_SRT_MARKUP = re.compile(r"(?<=[<{\\])(?=\S)|(?<=--)(?=>)|(?<=&)(?=#?\w+;)")


def srt(segments: Iterable[Segment]) -> str:
    """SubRip has no escapes, so an invisible word joiner goes into whatever a player would read as markup."""
    texts = ((_times(segment, ","), _IN_SRT_MARKUP.sub("\N{WORD JOINER}", _line(segment))) for segment in segments)
    return "".join(f"{number}\n{times}\n{text}\n\n" for number, (times, text) in enumerate(texts, 1))


def vtt(segments: Iterable[Segment]) -> str:
    cues = (f"{_times(segment, '.')}\n{html.escape(_line(segment), quote=False)}\n\n" for segment in segments)
    return "WEBVTT\n\n" + "".join(cues)


def _line(segment: Segment) -> str:
    return _BREAKS.sub(" ", segment.text).strip()


def _times(segment: Segment, decimal_mark: str) -> str:
    def clock(milliseconds: int) -> str:
        minutes, seconds = divmod(milliseconds // 1000, 60)
        return f"{minutes // 60:02}:{minutes % 60:02}:{seconds:02}{decimal_mark}{milliseconds % 1000:03}"

    start = round(1000 * segment.start)
    return f"{clock(start)} --> {clock(max(round(1000 * segment.end), start + 1))}"  # a cue can't be empty of time
