"""A thread-safe least-recently-used cache with weighted entries that may share components."""

from collections import OrderedDict
from collections.abc import Hashable, Mapping
from dataclasses import dataclass
from threading import Lock
from typing import NamedTuple


class _Entry[Value](NamedTuple):
    """A cached value, and the identifiers of its components."""

    value: Value
    component_ids: tuple[Hashable, ...]


@dataclass(slots=True)
class _Component:
    """A weighted object, and the number of entries that refer to it."""

    weight: int
    reference_count: int = 0


class WeightedLruCache[Key, Value]:
    """An LRU cache whose capacity limits the total weight of its entries' distinct components.

    The most recently stored entry is kept even if it alone exceeds the capacity.

    Args:
        capacity: The maximum total weight, in the caller's unit.
    """

    def __init__(self, capacity: int) -> None:
        self._remaining_capacity = capacity
        self._entries: OrderedDict[Key, _Entry[Value]] = OrderedDict()
        self._components: dict[Hashable, _Component] = {}
        self._lock = Lock()

    def get(self, key: Key) -> Value | None:
        """Return the value for `key` and mark it as the most recently used, or return None if there is none."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key].value

    def put(self, key: Key, value: Value, weight_by_component: Mapping[Hashable, int] | None = None) -> None:
        """Store `value` under `key`, and evict the least recently used entries until the rest fit.

        Args:
            key: Replaces any entry with the same key.
            value: The value to cache.
            weight_by_component: The weight of each component of the value, by its identifier. A component of several
                entries counts once, with the weight that was given first. By default the value weighs 1.
        """
        weight_by_component = weight_by_component or {id(value): 1}
        with self._lock:
            self._evict_entry(key)
            self._entries[key] = _Entry(value, tuple(weight_by_component))
            for component_id, weight in weight_by_component.items():
                if component_id not in self._components:
                    self._components[component_id] = _Component(weight)
                    self._remaining_capacity -= weight
                self._components[component_id].reference_count += 1
            while self._remaining_capacity < 0 and len(self._entries) > 1:
                self._evict_entry(next(iter(self._entries)))

    def remove_entry(self, key: Key) -> None:
        """Remove the entry for `key`, if there is one."""
        with self._lock:
            self._evict_entry(key)

    def _evict_entry(self, key: Key) -> None:
        """Remove an entry, and release the components that no other entry has. The caller holds the lock."""
        entry = self._entries.pop(key, None)
        if entry is None:
            return
        for component_id in entry.component_ids:
            component = self._components[component_id]
            component.reference_count -= 1
            if component.reference_count == 0:
                del self._components[component_id]
                self._remaining_capacity += component.weight
