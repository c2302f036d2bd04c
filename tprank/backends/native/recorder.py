"""A step that is recorded once and replayed in C, as a CUDA graph is on a GPU."""

from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, Protocol, Self, cast

from tprank.backends.native.kv_cache import NativeCacheView
from tprank.batch import Floats

if TYPE_CHECKING:
    from tprank.kernels._native import Program

MOST_RECORDINGS = 16


class View(Protocol):
    """Rows' indices into a cache, in arrays that a recording holds."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    def detach(self) -> None: ...

    def move_to(self, other: Self) -> None: ...


class Recorder:
    """Records a forward's kernel calls and barriers once for each shape, and replays them in C.

    `on_progress` gets the seconds waited at barriers, every few milliseconds. Only ranks that gather by the native
    barrier can use a recorder.
    """

    def __init__(self, on_progress: Callable[[float], None]) -> None:
        from tprank.kernels import _native

        self._native, self._on_progress = _native, on_progress
        self._recordings: dict[Hashable, tuple[Program, Sequence[View], Sequence[Floats]]] = {}

    def abandon(self) -> None:
        """Drop the recording under way, since NumPy has computed something that it would lack."""
        self._native.stop_recording()

    def repeat(
        self, key: Hashable, views: Sequence[View], rotations: Sequence[Floats], run: Callable[[], None]
    ) -> None:
        key = key, *(view.shape for view in views)
        if key in self._recordings:
            self._replay(*self._recordings[key], views, rotations)
            return
        for view in views:
            view.detach()
        self._native.start_recording()
        try:
            run()
        finally:
            program = self._native.stop_recording()
        if program is not None:
            self._recordings[key] = program, views, rotations
            if len(self._recordings) > MOST_RECORDINGS:
                del self._recordings[next(iter(self._recordings))]

    def _replay(
        self,
        program: "Program",
        own_views: Sequence[View],
        own_rotations: Sequence[Floats],
        views: Sequence[View],
        rotations: Sequence[Floats],
    ) -> None:
        for own, view in zip(own_views, views, strict=True):
            own.move_to(view)
        for recorded, rotation in zip(own_rotations, rotations, strict=True):
            recorded[:] = rotation
        left: int | None = 0
        while left is not None:
            left, waited, overflowed = self._native.replay(program, left)
            self._on_progress(waited)
            if overflowed:
                cast(NativeCacheView, views[0]).cache.note_overflow()
