"""Which of kvgate's kinds of route a request is for."""

import contextlib
import re
from enum import Enum, auto
from fnmatch import fnmatchcase

from aiohttp import web

from kvgate.api import API_OF_PATH
from kvgate.gateway.exchange import Exchange
from kvgate.outcome import Outcome, Refusal
from kvgate.settings import Mode, Settings

MODELS_PATH = "/v1/models"
VERSION_PATH = "/version"
LIMITS_PATH = "/kvgate/limits"
_MAX_PATH_CHARS = 200

# What changes or inspects the server itself, as of vLLM 0.36. Shadow mode passes none of these,
# wherever they stand in a path: a vLLM with `--root-path` serves them behind its prefix too.
_CONTROLS = re.compile(
    r"/(v1/(un)?load_lora_adapter|v1/fault_tolerance|adapters|invocations|metrics|server_info"
    r"|(start|stop)_profile|reset_|collective_rpc|sleep|wake_up|release_|checkpoint|pause|resume"
    r"|abort_|(is_)?scal(e|ing)_|is_|kv_event|get_world_size|\w*weight)"
)
# A path that no server on the way can read as another one: no escapes, and no dot segments.
_PLAIN_PATH = re.compile(r"(/[\w~:@+=,-][\w.~:@+=,-]*)+", re.ASCII)


class Route(Enum):
    API = auto()  # one of `Api`
    MODELS = auto()
    VERSION = auto()
    LIMITS = auto()
    PASSED = auto()  # on to vLLM as it came


def route_path(http: web.BaseRequest, settings: Settings) -> str:
    """The path without `root_path`, which counts only as whole segments, or a final slash."""
    path = http.path
    if (root := settings.root_path) and path.startswith(f"{root}/"):
        path = path.removeprefix(root)
    return path.rstrip("/")


def find_route(exchange: Exchange) -> Route:
    http = exchange.http
    path = exchange.path = route_path(http, exchange.config.settings)
    if api := API_OF_PATH.get(path):
        route, name, exchange.api = Route.API, path, api
    elif path == MODELS_PATH or path.startswith(MODELS_PATH + "/"):
        route, name = Route.MODELS, MODELS_PATH
    elif path == VERSION_PATH:
        route, name = Route.VERSION, path
    elif path == LIMITS_PATH:
        route, name = Route.LIMITS, path
    else:
        exchange.record.path = _shown_path(exchange)
        if _is_passed(exchange):
            return Route.PASSED
        raise Refusal(Outcome.ROUTE_NOT_FOUND, _advice(path))
    exchange.record.route = name
    if http.method != (method := allowed_method(path)):
        hint = " For a browser, list its origin in allowed_origins." * (http.method == "OPTIONS")
        raise Refusal(Outcome.METHOD_NOT_ALLOWED, f"This route takes {method}.{hint}")
    return route


def _shown_path(exchange: Exchange) -> str:
    """For the log. The query is left out, since some clients put their key there."""
    return exchange.http.rel_url.raw_path[:_MAX_PATH_CHARS].encode(errors="replace").decode()


def allowed_method(path: str) -> str:
    return "POST" if path in API_OF_PATH else "GET"


def _is_passed(exchange: Exchange) -> bool:
    path, config = exchange.path, exchange.config
    if not _PLAIN_PATH.fullmatch(path):
        return False
    for pattern in config.settings.extra_routes:
        if fnmatchcase(path, pattern):
            exchange.record.route = pattern
            return True
    with contextlib.suppress(Refusal):
        is_shadow = config.keyring.identify(exchange.http.headers).mode is Mode.SHADOW
        return is_shadow and not _CONTROLS.search(path)
    return False


def _advice(path: str) -> str:
    tail = "/" + "/".join(part for part in path.split("/") if part not in ("", "v1"))
    for known in (*API_OF_PATH, MODELS_PATH, LIMITS_PATH):
        if known.removeprefix("/v1") == tail:
            return f"No such route. Use {known}: an OpenAI client's base URL ends in /v1, once."
        if path.endswith(known) and known.startswith("/v1"):
            return f"No such route. Use {known}, or have the operator set root_path to the prefix."
    return (
        f"No such route. The routes are {', '.join(API_OF_PATH)}, {VERSION_PATH}, {LIMITS_PATH} "
        f"and {MODELS_PATH}. The operator can list others in extra_routes."
    )
