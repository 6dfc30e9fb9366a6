"""What a step log may say of a request, and under which id."""

import re
from hashlib import blake2b

# In the order of a life. The first two and the last two are the front end's.
EVENTS = (
    "arrived",
    "sent",
    "queued",
    "scheduled",
    "first_token",
    "preempted",
    "resumed",
    "finished",
    "aborted",
    "first_token_delivered",
    "delivered",
)
(
    ARRIVED,
    SENT,
    QUEUED,
    SCHEDULED,
    FIRST_TOKEN,
    PREEMPTED,
    RESUMED,
    FINISHED,
    ABORTED,
    FIRST_TOKEN_DELIVERED,
    DELIVERED,
) = range(len(EVENTS))

HELD_BY = (None, "limit", "cache")  # what keeps the waiting requests out

_PLAIN_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def key_of(request_id: str) -> bytes:
    """The same in every process."""
    return blake2b(request_id.encode(errors="backslashreplace"), digest_size=8).digest()


def shown_id(request_id: str) -> str:
    """A client may have chosen it, and put any text in it."""
    return request_id if _PLAIN_ID.fullmatch(request_id) else f"hashed-{key_of(request_id).hex()}"
