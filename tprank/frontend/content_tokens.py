"""Which of an answer's tokens wrote its content, and not its reasoning, its calls, markup or a stop string."""

from tprank.frontend.chat.parser import Stretch


class ContentTokens:
    """The places, in one choice's text, of the tokens that have yet to be sent."""

    def __init__(self) -> None:
        self._places: list[range] = []
        self._length = 0

    def add(self, length: int, has_text: bool) -> None:
        """Note a token, after which the text has this length. One that completes no character is of the next."""
        self._places.append(range(self._length, max(length, self._length + 1) if has_text else self._length))
        self._length = max(self._length, length)

    def are_known(self, decided: int, content_end: int) -> bool:
        """Whether each token has text that is known to be content, or only text that is known not to be."""
        last = next((place for place in reversed(self._places) if place), None)
        return last is None or last.stop <= decided or last.start < content_end

    def take(self, content: list[Stretch]) -> list[bool]:
        """For each token since the last call, whether it wrote any of this content."""
        places, self._places = self._places, []
        waiting, flags = [stretch for stretch in reversed(content) if stretch.text], []
        for place in places:
            while waiting and waiting[-1].end <= place.start:
                waiting.pop()
            flags.append(bool(place and waiting and waiting[-1].start < place.stop))
        return flags
