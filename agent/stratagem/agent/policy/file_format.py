"""The policy file: a JSON object that names its format version, its mission and its method, with that method's data."""

from pathlib import Path
from typing import Annotated, Any

from pydantic import Field
from pydantic_core import from_json

from stratagem.agent.errors import FieldPath, InvalidInput
from stratagem.agent.formats.input_files import decompress_content, read_file_bytes
from stratagem.agent.validation import Name, ValidatedModel

FORMAT_NAME = "stratagem-policy"
FORMAT_VERSION = 1
MAX_POLICY_BYTES = 48 * 2**20  # A file fits one gRPC message together with its mission.
POLICY_FILE_PATH: FieldPath = ("policy_file",)

_UTF8_BYTE_ORDER_MARK = b"\xef\xbb\xbf"

type PolicyFileArgument = bytes | str | Path | None
"""What a `policy_file` argument accepts: the content of a policy file as bytes, its path, or None for no policy."""


class StoredValue(ValidatedModel):
    """The value that `solve` reported."""

    mean: float
    """The expected value."""
    stderr: Annotated[float, Field(ge=0)]
    """Its standard error."""


class PolicyDocument(ValidatedModel):
    """The top level of a policy file."""

    format: str = FORMAT_NAME
    """Identifies the file as a policy."""
    version: int = FORMAT_VERSION
    """The version of the format."""
    mission: str = ""
    """The mission's name, for people."""
    mission_digest: Annotated[str, Field(pattern=r"^[0-9a-f]{64}$")]
    """The SHA-256 of the mission's canonical JSON."""
    method: Name
    """The solution method."""
    value: StoredValue
    """The policy's value."""
    upper_bound: float | None = None
    """A value that no policy exceeds, if one is known."""
    parameters: Any
    """The data of the method, which validates it."""


def read_policy_file(policy_file: PolicyFileArgument) -> bytes | None:
    """Return the uncompressed content for a `policy_file` argument, without validating it.

    Raises:
        InvalidInput: The file cannot be read, is empty, or is larger than `MAX_POLICY_BYTES`.
    """
    if policy_file is None:
        return None
    if not isinstance(policy_file, bytes | str | Path):
        message = f"must be a path or bytes, such as `Solution.policy_file`, got a {type(policy_file).__name__}"
        raise InvalidInput(message, POLICY_FILE_PATH)
    try:
        is_content = isinstance(policy_file, bytes)
        content = policy_file if is_content else read_file_bytes(Path(str(policy_file)), MAX_POLICY_BYTES)
        assert isinstance(content, bytes)
        content = decompress_content(content, "", MAX_POLICY_BYTES).removeprefix(_UTF8_BYTE_ORDER_MARK)
    except InvalidInput as error:
        problem, _, _ = error.message.partition("; ")
        raise _make_format_error(problem) from None
    if not content:
        raise _make_format_error("is empty")
    return content


def parse_policy_document(content: bytes) -> PolicyDocument:
    """Validate all of a policy file but its `parameters`.

    Raises:
        InvalidInput: It is not a policy file, is corrupt, or has a later version.
    """
    try:
        data = from_json(content, allow_inf_nan=False)  # It limits the nesting depth.
    except ValueError as error:
        raise _make_format_error(f"is not valid JSON ({error})") from None
    if not isinstance(data, dict) or data.get("format") != FORMAT_NAME:
        raise _make_format_error(f'is not a policy file, since it lacks "format": "{FORMAT_NAME}"')
    version = data.get("version")
    if type(version) is not int or not 1 <= version <= FORMAT_VERSION:
        message = f"must be from 1 to {FORMAT_VERSION}, got {version!s:.20}; upgrade Stratagem, or run `solve` again"
        raise InvalidInput(message, (*POLICY_FILE_PATH, "version"))
    return PolicyDocument.parse(data, POLICY_FILE_PATH)


def _make_format_error(problem: str) -> InvalidInput:
    return InvalidInput(f"{problem}; give a file that `solve` wrote", POLICY_FILE_PATH)
