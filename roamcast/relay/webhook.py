"""Posting notifications to a webhook, signed as https://www.standardwebhooks.com specifies."""

from datetime import UTC, datetime

import aiohttp
import orjson
from standardwebhooks import Webhook

from roamcast.relay.delivery import Delivery, Failure
from roamcast.state.backlog import Message

PATIENCE_S = 15
# These statuses blame the one message, so the user's next messages need not wait for it.
REFUSALS = 400, 413, 422


async def post_backlog(delivery: Delivery, url: str, secret: str) -> None:
    """Post each of a backlog's notifications to a URL, until cancelled."""
    signer = Webhook(secret)

    async def post(message: Message) -> Failure | None:
        name, now = orjson.loads(message.body)["id"], datetime.now(UTC)
        headers = {
            "Content-Type": "application/json",
            "webhook-id": name,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": signer.sign(name, now, message.body),
        }
        try:
            # A redirect is not followed, since only the operator may say where positions go.
            async with session.post(
                url, data=message.body, headers=headers, allow_redirects=False
            ) as reply:
                status = reply.status
        except (aiohttp.ClientError, TimeoutError) as error:
            # The error's own text may quote the URL, which is often a secret.
            return Failure(f"the receiver cannot be reached ({type(error).__name__})")
        is_accepted = 200 <= status < 300
        return (
            None if is_accepted else Failure(f"the receiver answers {status}", status in REFUSALS)
        )

    async with aiohttp.ClientSession(timeout=aiohttp.ClientTimeout(PATIENCE_S)) as session:
        await delivery.run(post)
