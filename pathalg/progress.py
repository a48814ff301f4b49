"""Progress bars on standard error, shown only on a terminal and only once the work has proved long."""

from collections.abc import Collection, Iterable
from typing import TypeVar

T = TypeVar("T")


def track(items: Collection[T], description: str) -> Iterable[T]:
    from tqdm import tqdm

    bar: Iterable[T] = tqdm(items, description, delay=1.5, leave=False, disable=None)
    return bar
