"""The settings in force, in the forms that the request path needs."""

from kvgate.api import FieldPolicy
from kvgate.settings import Settings
from kvgate.tenancy import Keyring


class Config:
    """Never changed: a reload makes a new one, and a request keeps the one that it arrived with."""

    def __init__(self, settings: Settings) -> None:
        self.settings = settings
        self.keyring = Keyring(settings)
        self.tenants = settings.resolved_tenants()
        lanes = (lane for each in self.tenants.values() for lane in (each, each.as_flex()))
        self.policies = [lane.policy for lane in lanes]
        self.fields = FieldPolicy(
            allowed_fields=frozenset(settings.allowed_fields),
            allowed_media_domains=frozenset(settings.allowed_media_domains),
            allowed_media_paths=frozenset(settings.allowed_media_paths),
            max_sequences=settings.limits.max_sequences,
        )
        # vLLM stores a response in the replica that made it, and such requests must return there.
        self.keeps_responses = not settings.allowed_fields.isdisjoint(
            ("previous_response_id", "background")
        )
