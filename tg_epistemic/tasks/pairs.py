"""Which domain to train on, and which to test on."""

import re
from collections.abc import Collection, Iterable
from itertools import permutations

from tg_epistemic.methods.registry import to_list
from tg_epistemic.utils.messages import check_choice

Pairs = str | Iterable[str | tuple[str, str]] | None


def group_targets_by_source(domains: Collection[str], pairs: Pairs = None) -> dict[str, list[str]]:
    """Every ordered pair of domains, or those written as `source:target` or `source->target`."""
    specs = permutations(domains, 2) if pairs is None else to_list(pairs)
    parsed = [tuple(map(str.strip, re.split("->|:", pair) if isinstance(pair, str) else pair)) for pair in specs]
    if not parsed:
        raise ValueError(f"`pairs` must hold at least one pair (got {pairs!r}).")
    targets: dict[str, list[str]] = {}
    for pair in dict.fromkeys(parsed):
        if len(set(pair)) != 2 or len(pair) != 2:
            raise ValueError(f"`pairs` must name two different domains as source:target (got {':'.join(pair)!r}).")
        for name in pair:
            check_choice("domain", name, domains)
        targets.setdefault(pair[0], []).append(pair[1])
    return targets
