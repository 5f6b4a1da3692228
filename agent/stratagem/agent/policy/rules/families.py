"""Finds the components of a mission from its names, since sets are expanded before a mission is compiled.

A *pattern* is a name with one part replaced by the placeholder, such as `repair_<i>` or `reboot(<i>)`. A wrong guess
is harmless: it only offers the search rules that do not help.
"""

import re
from collections import defaultdict
from collections.abc import Hashable, Mapping
from itertools import combinations_with_replacement
from typing import NamedTuple

from stratagem.agent.policy.rules.language import MEMBER_PLACEHOLDER

_WORD_PATTERN = re.compile(r"\d+|[^\W\d_]+")
_MAX_WORD_COUNT = 12  # A name with more has no patterns.
_MIN_MEMBER_COUNT = 2


class Family(NamedTuple):
    """Members that each have an action or a node for each of the patterns.

    Attributes:
        members: Their names, in natural order.
        action_patterns: The patterns of their actions.
        node_patterns: The patterns of their nodes.
    """

    members: tuple[str, ...]
    action_patterns: list[str]
    node_patterns: list[str]

    def list_names(self, pattern: str) -> list[str]:
        """Return the name [member] that `pattern` stands for."""
        return [pattern.replace(MEMBER_PLACEHOLDER, member) for member in self.members]


def find_families(actions: Mapping[str, Hashable], nodes: Mapping[str, Hashable]) -> list[Family]:
    """Return the families that have a node pattern, the largest first. Each action is in at most one.

    Args:
        actions: The signature of each action, by name. All names of one pattern must have equal signatures.
        nodes: The same for the nodes.
    """
    node_members = _index_patterns(nodes)
    node_patterns_by_member = defaultdict(list)
    for pattern, members in node_members.items():
        for member in members:
            node_patterns_by_member[member].append(pattern)
    families: dict[tuple[str, ...], Family] = {}
    assigned_actions: set[str] = set()
    for pattern, members in sorted(_index_patterns(actions).items(), key=lambda item: _rank_pattern(*item)):
        ordered_members = tuple(sorted(members, key=_compute_natural_key))
        node_patterns = [key for key in node_patterns_by_member[ordered_members[0]] if members <= node_members[key]]
        family = Family(ordered_members, [], node_patterns)
        if node_patterns and assigned_actions.isdisjoint(family.list_names(pattern)):
            assigned_actions.update(family.list_names(pattern))
            families.setdefault(ordered_members, family).action_patterns.append(pattern)
    return list(families.values())


def _index_patterns(signatures: Mapping[str, Hashable]) -> dict[str, set[str]]:
    """Return the members of each pattern that several names with one signature have."""
    members_by_key: dict[tuple[str, Hashable], set[str]] = defaultdict(set)
    for name, signature in signatures.items():
        words = list(_WORD_PATTERN.finditer(name))
        if len(words) > _MAX_WORD_COUNT or MEMBER_PLACEHOLDER in name:
            continue
        for first, last in combinations_with_replacement(words, 2):
            pattern = name[: first.start()] + MEMBER_PLACEHOLDER + name[last.end() :]
            if pattern != MEMBER_PLACEHOLDER:
                members_by_key[pattern, signature].add(name[first.start() : last.end()])
    largest_last = sorted(members_by_key.items(), key=lambda item: len(item[1]))
    return {pattern: members for (pattern, _), members in largest_last if len(members) >= _MIN_MEMBER_COUNT}


def _rank_pattern(pattern: str, members: set[str]) -> tuple[int, bool, int, str]:
    """Return the key that prefers more members, then whole words as members, and then shorter members."""
    prefix, _, suffix = pattern.partition(MEMBER_PLACEHOLDER)
    return -len(members), prefix[-1:].isalnum() or suffix[:1].isalnum(), -len(pattern), pattern


def _compute_natural_key(name: str) -> tuple[list[tuple[int, str]], str]:
    """Return the key that sorts `x2` before `x10`."""
    return [(len(word) if word.isdecimal() else 0, word) for word in _WORD_PATTERN.findall(name)], name
