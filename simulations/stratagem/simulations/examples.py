"""The example missions that are bundled with the package."""

from importlib.resources import files

from stratagem.agent import Adjustments, InvalidInput, Mission, Source
from stratagem.agent.errors import format_unknown_name

_EXAMPLE_PACKAGE = "stratagem.missions"
_SUFFIX = ".yaml"


def list_example_names() -> list[str]:
    """Return the names of the examples, in alphabetical order."""
    file_names = (path.name for path in files(_EXAMPLE_PACKAGE).iterdir())
    return sorted(name.removesuffix(_SUFFIX) for name in file_names if name.endswith(_SUFFIX))


def load_example_source(name: str, adjustments: Adjustments | None = None) -> Source:
    """Return the example `name` together with its text, so that errors can give line numbers. See `example`."""
    names = list_example_names()
    if name not in names:
        raise InvalidInput(format_unknown_name("example", name, names))
    return Source(files(_EXAMPLE_PACKAGE).joinpath(name + _SUFFIX).read_bytes(), name, adjustments)


def example(name: str, adjustments: Adjustments | None = None) -> Mission:
    """Load a bundled example mission.

    Args:
        name: The example's name, such as "seaport" or "storm".
        adjustments: Overrides of the mission's fields or initial states.

    Raises:
        InvalidInput: There is no such example, or an override is invalid.
    """
    return load_example_source(name, adjustments).mission
