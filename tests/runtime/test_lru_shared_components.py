"""The cache of run snapshots stays consistent when entries give a shared component different weights."""

from stratagem.agent.runtime.lru_cache import WeightedLruCache


def test_removal_refunds_the_weight_that_a_shared_component_was_charged():
    cache = WeightedLruCache(10)
    for _ in range(5):
        cache.put("first", 1, {"shared": 9})
        cache.put("second", 2, {"shared": 1})
        cache.remove_entry("first")
        cache.remove_entry("second")
    cache.put("first", 1, {"one": 5})
    cache.put("second", 2, {"other": 5})
    assert cache.get("first") == 1
