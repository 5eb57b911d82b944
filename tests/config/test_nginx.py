"""config/nginx.conf keeps in step with kvgate's defaults."""

import re
from pathlib import Path

from kvgate.settings import load_settings

CONFIG = Path(__file__).parents[2] / "config"


def amount(directive, units):
    text = (CONFIG / "nginx.conf").read_text()
    ((number, unit),) = re.findall(rf"(?m)^ *{directive} (\d+)(\w);", text)
    return int(number) * units[unit]


def test_nginx_outwaits_every_tenant():
    tenants = load_settings(CONFIG / "kvgate.yaml").resolved_tenants().values()
    longest_seconds = max(tenant.max_wait_seconds for tenant in tenants)
    for directive in ("proxy_read_timeout", "proxy_send_timeout"):
        assert amount(directive, {"s": 1, "h": 3600}) > longest_seconds


def test_nginx_takes_the_bodies_that_kvgate_takes():
    limits = load_settings(CONFIG / "kvgate.yaml").limits
    assert amount("client_max_body_size", {"m": 1 << 20}) == limits.max_body_bytes
