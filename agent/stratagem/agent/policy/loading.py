"""Converts between policies and the content of policy files. Parsed policies are cached, so that runs share them."""

import hashlib
from dataclasses import dataclass

from stratagem.agent.errors import InvalidInput, format_unknown_name
from stratagem.agent.model.compiled_mission import CompiledMission
from stratagem.agent.policy.file_format import (
    POLICY_FILE_PATH,
    PolicyDocument,
    PolicyFileArgument,
    StoredValue,
    parse_policy_document,
    read_policy_file,
)
from stratagem.agent.policy.interface import MethodResult, SavedPolicy
from stratagem.agent.policy.methods.registry import POLICY_TYPE_BY_METHOD
from stratagem.agent.runtime.lru_cache import WeightedLruCache

_CACHE_BYTES = 2**28
_MIN_CACHE_ENTRY_BYTES = 2**23  # Limits the number of entries, each of which keeps its mission alive.
_SHOWN_DIGEST_LENGTH = 12


@dataclass(frozen=True, eq=False)
class LoadedPolicy:
    """A policy file that has passed all validation.

    Attributes:
        policy: The policy.
        model: Its mission.
        content: The file's content.
        digest: The SHA-256 of `content`, in hexadecimal.
        stored_value: The value that the file states. Nothing verifies it.
        stored_upper_bound: The same for the upper bound, if the file has one.
    """

    policy: SavedPolicy
    model: CompiledMission
    content: bytes
    digest: str
    stored_value: StoredValue
    stored_upper_bound: float | None

    @property
    def byte_count(self) -> int:
        """The approximate memory use, without that of `model`."""
        return len(self.content) + self.policy.byte_count


_policies: WeightedLruCache[tuple[CompiledMission, str], LoadedPolicy] = WeightedLruCache(_CACHE_BYTES)


def serialize_policy(model: CompiledMission, result: MethodResult, upper_bound: float | None) -> bytes:
    """Return the content of the file for the policy of `result`, with the best `upper_bound` of any method."""
    document = PolicyDocument(
        mission=model.mission.name,
        mission_digest=model.digest,
        method=result.policy.method,
        value=StoredValue(mean=result.mean, stderr=result.stderr),
        upper_bound=upper_bound,
        parameters=result.policy.serialize_parameters().model_dump(mode="json", exclude_defaults=True),
    )
    return document.model_dump_json().encode() + b"\n"


def load_policy_file(model: CompiledMission, policy_file: PolicyFileArgument) -> LoadedPolicy | None:
    """Return the policy for a `policy_file` argument, as `load_policy` does, or None if there is none."""
    content = read_policy_file(policy_file)
    return None if content is None else load_policy(model, content)


def load_policy(model: CompiledMission, content: bytes) -> LoadedPolicy:
    """Return the policy for `model` in `content`, which is a result of `read_policy_file`.

    Raises:
        InvalidInput: The file is invalid, or is for another mission.
    """
    digest = hashlib.sha256(content).hexdigest()
    loaded = _policies.get((model, digest))
    if loaded is None:
        document = parse_policy_document(content)
        _validate_mission_digest(model, document)
        if document.method not in POLICY_TYPE_BY_METHOD:
            message = format_unknown_name("method", document.method, POLICY_TYPE_BY_METHOD)
            raise InvalidInput(message, (*POLICY_FILE_PATH, "method"))
        policy = POLICY_TYPE_BY_METHOD[document.method].parse(model, document.parameters)
        loaded = LoadedPolicy(policy, model, content, digest, document.value, document.upper_bound)
        _policies.put((model, digest), loaded, {id(loaded): max(loaded.byte_count, _MIN_CACHE_ENTRY_BYTES)})
    return loaded


def _validate_mission_digest(model: CompiledMission, document: PolicyDocument) -> None:
    if document.mission_digest != model.digest:
        raise InvalidInput(
            f"is a policy for another mission: {document.mission[:100]!r} with the digest "
            f"{document.mission_digest[:_SHOWN_DIGEST_LENGTH]}, not {model.mission.name!r} with "
            f"{model.digest[:_SHOWN_DIGEST_LENGTH]}; give the mission and overrides of `solve`, or run it again",
            POLICY_FILE_PATH,
        )
