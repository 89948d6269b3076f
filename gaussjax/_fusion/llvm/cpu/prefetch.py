"""Fetches the next tile a few cache lines at a time, so that memory and arithmetic overlap."""

import contextlib
from collections.abc import Iterator, Sequence

from gaussjax._fusion.llvm.builder import Function
from gaussjax._fusion.llvm.memory import CACHE_LINE, ceiling
from gaussjax._fusion.llvm.values import INT32, Value, suffix

_MOST_AT_ONCE = 32
_MOST_IN_FIRST_CACHE = 256


@contextlib.contextmanager
def meanwhile(code: Function, regions: Sequence[tuple[Value, int]]) -> Iterator[None]:
    """Spread these regions, each an address and a count of lines, over the code emitted here.

    A prefetch never faults, so a region may lie past the end of its array.
    """
    begun = code.cost
    with code.sites() as sites:
        yield
    if not regions or not sites:
        return
    total = sum(count for _, count in regions)
    nearness = 3 if total <= _MOST_IN_FIRST_CACHE else 2
    hints = [code.constant(n, INT32) for n in (0, nearness, 1)]  # the others say "to read data"
    rate = total / (sites[-1].cost - begun)
    waiting, fetched, done = list(regions), 0, 0
    for site in sites:
        due = rate * (site.cost - begun) - fetched
        while waiting and due >= site.trips / 2:
            start, count = waiting[0]
            # With fewer lines left than trips, each is asked for more than once.
            share = min(count - done, round(due + 0.5), _MOST_AT_ONCE * site.trips)
            with code.after(site.line):
                first = start.offset(site.counter * ceiling(share * CACHE_LINE, site.trips))
                for line in range(done, done + ceiling(share, site.trips)):
                    address = first.offset(line * CACHE_LINE)
                    code.call(f"llvm.prefetch.{suffix(address)}", [address, *hints])
            fetched, done, due = fetched + share, done + share, due - share
            if done < count:
                break
            waiting, done = waiting[1:], 0
