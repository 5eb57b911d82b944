"""What `kvgate check` says of the place where usage is kept."""

from typing import Any

from kvgate.settings import Settings
from kvgate.tenancy.usage import UsageError, keeper_for

_LASTING = "kvgate does not start until this is mended, since every restart would renew budgets."
_PASSING = (
    "kvgate serves meanwhile and keeps usage in memory, where a restart loses it. A proxy that "
    "starts now does not know what has been spent."
)


async def with_usage_checked(result: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """Adds `saves_usage` to the result, which is None if no usage is kept, and the cause if not."""
    keeper = keeper_for(settings)
    if keeper is None:
        return result | {"saves_usage": None}
    try:
        await keeper.check()
    except UsageError as error:
        finding = {
            "upstream": None,
            "code": "usage_not_saved",
            "evidence": f"{error}.",
            "advice": _PASSING if error.may_pass else _LASTING,
        }
        return result | {
            "can_serve": result["can_serve"] and error.may_pass,
            "findings": [finding, *result["findings"]],
            "saves_usage": False,
        }
    finally:
        await keeper.close()
    return result | {"saves_usage": True}
