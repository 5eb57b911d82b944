"""Sends one slice of a long prompt, which the admission core has asked for."""

import logging
from collections.abc import Mapping
from time import monotonic

from kvgate.admission import Usage
from kvgate.api import Api, engine_gave_up, usage_of_reply
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.identity import key_for
from kvgate.timeouts import awake_timeout
from kvgate.upstream import Broken, CannotConnect, Engine, Replica

log = logging.getLogger(__name__)


class _SliceCall:
    """While an engine has a call, a replica that is being removed is not closed."""

    streams = False

    def abandon(self) -> None:
        """A slice has a timeout of its own, which is shorter than the test for a hang."""

    def leave(self) -> None:
        """A slice is short, and its request's next step goes elsewhere."""


async def send_slice(
    exchange: Exchange, replica: Replica, engine: Engine, body: bytes, headers: Mapping[str, str]
) -> Usage | None:
    """None if it has failed. By then the replica is set aside, if the fault lies with it."""
    connections, reply, call, usage = replica.client.connections, None, _SliceCall(), None
    engine.begin(call, monotonic())
    try:
        async with awake_timeout(exchange.config.settings.timeouts.stall_seconds):
            key = key_for(exchange, replica)
            reply = await connections.send("POST", Api.COMPLETIONS, [body], headers, key)
            answer = b""
            while chunk := await reply.read():
                answer += chunk
        is_served = reply.status == 200 and not engine_gave_up(answer)
        if is_served and (usage := usage_of_reply(Api.COMPLETIONS, answer)):
            engine.progress_at = monotonic()
            return usage
        cause = f"status {reply.status}"
    except (TimeoutError, CannotConnect, Broken) as error:
        cause = type(error).__name__
    finally:
        if reply is not None:
            connections.release(reply)
        engine.end(call, answered=usage is not None)
    log.warning("%s: a slice failed (%s), so long prompts go whole for now.", replica.name, cause)
    await replica.examine(engine)
    return None
