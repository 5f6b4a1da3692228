"""Validation of the fields that several request messages share."""

import hashlib
from typing import Any

from stratagem.agent import Adjustments, InvalidInput, Mission, Settings, parse_mission
from stratagem.services.proto_conversion import decode_message
from stratagem.services.server.handler import CallContext

_IDEMPOTENCY_KEY_LENGTH = 32  # Hexadecimal digits.


def parse_request_mission(request: Any) -> Mission:
    """Return the request's `mission` or `mission_text`, with its `adjustments` applied.

    Raises:
        InvalidInput: The mission is missing or invalid.
    """
    adjustments = Adjustments.parse(decode_message(request.adjustments), ("adjustments",))
    if request.HasField("mission"):
        return parse_mission(decode_message(request.mission), "mission", adjustments)
    if request.HasField("mission_text"):
        return parse_mission(request.mission_text, "mission_text", adjustments)
    raise InvalidInput("is required; set `mission` or `mission_text`", ("mission",))


def parse_request_settings(context: CallContext, request: Any) -> Settings:
    """Return the request's `settings`.

    Raises:
        InvalidInput: They are invalid, or their time limit exceeds the server's maximum.
    """
    settings = Settings.parse(decode_message(request.settings), ("settings",))
    max_seconds = context.settings.max_seconds
    if settings.seconds is not None and settings.seconds > max_seconds:
        message = f"must be at most {max_seconds:g}, this server's --max-seconds, got {settings.seconds:g}"
        raise InvalidInput(message, ("settings", "seconds"))
    return settings


def compute_idempotency_key(request: Any) -> str | None:
    """Return the key under which a write is deduplicated, or None if the request has no `request_id`.

    The key is a hash of the complete request, so a different request that reuses an id is still applied.
    """
    if not request.request_id:
        return None
    content = request.DESCRIPTOR.name.encode() + request.SerializeToString(deterministic=True)
    return hashlib.sha256(content).hexdigest()[:_IDEMPOTENCY_KEY_LENGTH]
