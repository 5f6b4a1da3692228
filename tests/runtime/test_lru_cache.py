"""The weighted LRU cache."""

from stratagem.agent.runtime.lru_cache import WeightedLruCache


def test_least_recently_used_entry_is_evicted():
    cache = WeightedLruCache(2)
    cache.put("a", "first")
    cache.put("b", "second")
    cache.get("a")
    cache.put("c", "third")
    assert [cache.get(key) for key in "abc"] == ["first", None, "third"]


def test_shared_component_counts_once():
    cache = WeightedLruCache(12)
    cache.put("a", "first", {"mission": 10, "a": 1})
    cache.put("b", "second", {"mission": 10, "b": 1})
    assert [cache.get(key) for key in "ab"] == ["first", "second"]


def test_oversized_entry_is_kept_alone():
    cache = WeightedLruCache(2)
    cache.put("a", "first")
    cache.put("b", "second", {"b": 5})
    assert [cache.get(key) for key in "ab"] == [None, "second"]


def test_removal_releases_capacity():
    cache = WeightedLruCache(2)
    cache.put("a", "first")
    cache.put("b", "second")
    cache.remove_entry("b")
    cache.put("c", "third")
    assert cache.get("a") == "first"
