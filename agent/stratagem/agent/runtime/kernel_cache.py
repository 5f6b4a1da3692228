"""On-disk cache of compiled kernels, keyed by all the source files that their machine code depends on.

numba invalidates a cached function only when its defining file changes, although the machine code also contains the
functions and constants that the file imports. The cache locators below put a digest of all those files in
the name of each cache file. A stale file is thus never opened, which matters because it may pickle classes that no
longer exist. The locators are installed through numba's `CACHE_LOCATOR_CLASSES` setting, for our kernels only.
"""

import re
import sys
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from hashlib import sha256
from pathlib import Path
from threading import Lock
from types import ModuleType
from typing import Any, NamedTuple

from numba import config
from numba.core import caching
from numba.core.dispatcher import Dispatcher

_TOP_LEVEL_IMPORT_PATTERN = re.compile(rb"^from (\S+) import", re.MULTILINE)
_PROJECT_PREFIX = "stratagem."
_DIGEST_LENGTH = 16  # Hexadecimal digits.

_config_lock = Lock()


class _ModuleScan(NamedTuple):
    """The checksum of a module's source, and the project modules that it imports at its top level."""

    checksum: bytes
    imports: frozenset[str]


@cache
def _scan_module(module_name: str) -> _ModuleScan:
    """Read the source of a module that is loaded or being loaded."""
    module = sys.modules[module_name]
    source = Path(str(module.__file__)).read_bytes()
    imports = [name.decode() for name in _TOP_LEVEL_IMPORT_PATTERN.findall(source)]
    imports += [value.__name__ for value in vars(module).values() if isinstance(value, ModuleType)]
    return _ModuleScan(sha256(source).digest(), frozenset(name for name in imports if name.startswith(_PROJECT_PREFIX)))


@cache
def compute_source_digest(module_name: str) -> str:
    """Return a digest of a loaded module and of all project modules that it imports, directly or not."""
    reached = {module_name}
    pending = [module_name]
    while pending:
        new_imports = _scan_module(pending.pop()).imports - reached
        reached |= new_imports
        pending += new_imports
    checksums = b"".join(_scan_module(name).checksum for name in sorted(reached))
    return sha256(checksums).hexdigest()[:_DIGEST_LENGTH]


class _SourceDigestMixin:
    """Makes a numba cache locator name a function's cache files by `compute_source_digest`."""

    def __init__(self, function: Callable[..., Any], source_path: str) -> None:
        super().__init__(function, source_path)  # type: ignore[call-arg]
        self._function = function

    def get_disambiguator(self) -> str:
        """Return the part of a cache file's name that follows the function's name."""
        return f"{self._function.__code__.co_firstlineno}-{compute_source_digest(self._function.__module__)}"


class ConfiguredDirectoryLocator(_SourceDigestMixin, caching.UserProvidedCacheLocator):  # type: ignore[misc]
    """Stores kernels under `NUMBA_CACHE_DIR`, if that is set."""

    def get_cache_path(self) -> str:
        """Return one directory for all installations: they share the kernels whose sources are equal."""
        return str(Path(config.CACHE_DIR) / "stratagem")


class SourceTreeLocator(_SourceDigestMixin, caching.InTreeCacheLocator):  # type: ignore[misc]
    """Stores kernels in `__pycache__` beside their source, if that is writable."""


class UserDirectoryLocator(_SourceDigestMixin, caching.UserWideCacheLocator):  # type: ignore[misc]
    """Stores kernels in the user's cache directory."""


_LOCATORS = (ConfiguredDirectoryLocator, SourceTreeLocator, UserDirectoryLocator)  # In order of preference.


def enable_disk_cache(dispatcher: Dispatcher) -> None:
    """Cache the machine code of `dispatcher` in the first writable location; without one, each process compiles."""
    with _config_lock:
        previous_locators = config.CACHE_LOCATOR_CLASSES
        config.CACHE_LOCATOR_CLASSES = ",".join(f"{__name__}.{locator.__name__}" for locator in _LOCATORS)
        try:
            with suppress(RuntimeError):  # numba's error for "no locator available".
                dispatcher.enable_caching()
        finally:
            config.CACHE_LOCATOR_CLASSES = previous_locators
