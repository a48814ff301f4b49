"""Progress bars on standard error, shown only on a terminal and only once the work has proved long."""

from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from typing import TypeVar

from tqdm import tqdm

T = TypeVar("T")
DELAY = 1.5  # seconds
FORMAT = "{desc}: {percentage:3.0f}%|{bar}| {remaining} left"


@contextmanager
def counter(description: str, total: float) -> Iterator[Callable[[], object]]:
    """Gives a function to call after each of `total` steps."""
    with tqdm(desc=description, total=total, bar_format=FORMAT, delay=DELAY, leave=False, disable=None) as bar:
        yield lambda: bar.update(min(1, total - bar.n))


def track(items: Collection[T], description: str) -> Iterator[T]:
    with counter(description, len(items)) as advance:
        for item in items:
            yield item
            advance()
