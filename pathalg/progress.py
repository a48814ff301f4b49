"""Progress bars on standard error, shown only on a terminal and only once the work has proved long."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")


@contextmanager
def counter(description: str, total: int | None = None) -> Iterator[Callable[[int], object]]:
    with tqdm(desc=description, total=total, delay=1.5, leave=False, disable=None) as bar:
        yield bar.update


def track(items: Collection[T], description: str) -> Iterator[T]:
    with counter(description, len(items)) as advance:
        for item in items:
            yield item
            advance(1)
