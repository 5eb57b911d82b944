"""Sends one slice of a long prompt, which the admission core has asked for."""

import logging
from collections.abc import Mapping

from kvgate.admission import Usage
from kvgate.api import Api, engine_gave_up, usage_of_reply
from kvgate.gateway.exchange import Exchange
from kvgate.gateway.identity import key_for
from kvgate.timeouts import awake_timeout
from kvgate.upstream import Broken, CannotConnect, Replica

log = logging.getLogger(__name__)


async def send_slice(
    exchange: Exchange, replica: Replica, body: bytes, headers: Mapping[str, str]
) -> Usage | None:
    """None if it has failed. The request then goes whole, and meets any real fault itself."""
    connections, reply = replica.client.connections, None
    exchange.record.slices += 1
    try:
        async with awake_timeout(exchange.config.settings.timeouts.stall_seconds):
            key = key_for(exchange, replica)
            reply = await connections.send("POST", Api.COMPLETIONS, [body], headers, key)
            answer = b""
            while chunk := await reply.read():
                answer += chunk
        is_served = reply.status == 200 and not engine_gave_up(answer)
        if is_served and (usage := usage_of_reply(Api.COMPLETIONS, answer)):
            return usage
        cause = f"status {reply.status}"
    except (TimeoutError, CannotConnect, Broken) as error:
        cause = type(error).__name__
    finally:
        if reply is not None:
            connections.release(reply)
    log.warning("%s: a slice failed (%s), so long prompts go whole for now.", replica.name, cause)
    return None
