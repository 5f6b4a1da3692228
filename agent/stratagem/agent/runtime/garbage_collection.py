"""Keeps Python's cyclic garbage collector from traversing many objects that are not garbage."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager


def freeze_live_objects(*, collect_first: bool) -> None:
    """Exempt all present objects from later collections. Reference counting still frees them.

    A full collection of numba's objects takes 0.1 s or more, which would make a short decision miss its time limit.

    Args:
        collect_first: Whether there is enough cyclic garbage, such as a compiler's, to be worth a full collection.
    """
    if collect_first:
        gc.collect()
    gc.freeze()


@contextmanager
def pause_garbage_collection() -> Iterator[None]:
    """Disable the collector for the whole process within the context.

    A full collection also traverses numba's many objects, which doubles the time to load a large mission.
    """
    if not gc.isenabled():  # Whoever disabled it, possibly another thread, also enables it.
        yield
        return
    gc.disable()
    try:
        yield
    finally:
        gc.enable()
