import pytest

from kvgate.admission.messages import Priority, TenantPolicy
from kvgate.settings import Settings, SettingsError, Tenant, key_digest


def tenant_file(*lines):
    return "tenants:\n  a:\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("given", "url", "name"),
    [
        *((f"http://h:8000{end}", "http://h:8000", "h:8000") for end in ("", "/", "/v1", "/v1/")),
        ("localhost:8000", "http://localhost:8000", "localhost:8000"),
        ("https://H/team/v1", "https://h/team", "h:443/team"),
        ("http://[::1]:8000/v1", "http://[::1]:8000", "[::1]:8000"),
    ],
)
def test_upstream_urls_are_normalised_and_named(given, url, name):
    (upstream,) = Settings.model_validate({"upstreams": [{"url": given}]}).upstreams
    assert (upstream.url, upstream.name) == (url, name)


def test_without_tenants_everyone_is_the_default_tenant(load):
    assert Settings().resolved_tenants() == {
        "default": Tenant("default", max_wait_seconds=540, patient=True)
    }
    tenant = load("tenant_defaults: {priority: batch}\nmode: shadow").resolved_tenants()["default"]
    assert (tenant.priority, tenant.mode) == ("batch", "shadow")


@pytest.mark.parametrize(
    ("lines", "waits"),
    [
        (["priority: interactive"], (4, 2.5)),
        ([], (540, 2.5)),
        (["standing_wait_seconds: 5"], (20, 5)),
        (["priority: batch"], (540, 540)),
        (["priority: batch", "max_wait_seconds: 60"], (60, 60)),
        (["max_wait_seconds: 0"], (0, 0)),
        (["max_wait_seconds: 300", "standing_wait_seconds: 100"], (300, 100)),
    ],
)
def test_waits_follow_the_priority(load, lines, waits):
    tenant = load(tenant_file("api_keys: [k]", *lines)).resolved_tenants()["a"]
    assert (tenant.max_wait_seconds, tenant.standing_wait_seconds) == waits
    assert tenant.policy.patient == (not lines)


def test_a_tenant_beats_the_defaults_which_beat_the_top_level(load):
    tenants = load("""
        on_context_overflow: clamp
        tenant_defaults: {weight: 2, max_concurrent: 8, tokens_per_minute: 1000, mode: shadow}
        tenants:
          a: {api_keys: [ka], max_kv_share: 0.5}
          b: {api_keys: [kb], weight: 1, tokens_per_minute: null, on_context_overflow: reject}
    """).resolved_tenants()
    a, b = tenants["a"], tenants["b"]
    assert a.policy == TenantPolicy("a", Priority.STANDARD, 2, 540, 2.5, 8, 0.5, patient=True)
    assert (a.tokens_per_minute, a.on_context_overflow, a.mode) == (1000, "clamp", "shadow")
    assert (b.weight, b.tokens_per_minute, b.on_context_overflow) == (1, None, "reject")


def test_keys_come_in_four_forms(load, tmp_path, monkeypatch):
    monkeypatch.setenv("SOME_KEY", "sk-3\n")
    (tmp_path / "key").write_text("sk-4\r\n", encoding="utf-16")
    keys = f"[sk-1, 'SHA256:{key_digest('sk-2').upper()}', 'env:SOME_KEY', 'file:key']"
    digests = load(tenant_file(f"api_keys: {keys}")).tenants["a"].api_keys
    assert [d.key.get_secret_value() for d in digests] == [
        key_digest(f"sk-{i}") for i in (1, 2, 3, 4)
    ]


def test_paths_start_from_the_files_folder(load, tmp_path):
    (tmp_path / "folder").mkdir()
    (tmp_path / "chat.jinja").touch()
    models = load(
        "models: {a: {tokenizer: ./folder, chat_template: chat.jinja}, b: {tokenizer: org/b}, c: }"
    ).models
    assert models["a"].tokenizer == str(tmp_path / "folder")
    assert models["a"].chat_template == tmp_path / "chat.jinja"
    assert (models["b"].tokenizer, models["c"].tokenizer) == ("org/b", None)


@pytest.mark.parametrize(("text", "size"), [("32MiB", 32 << 20), ("1.5 kb", 1500), ("1_024", 1024)])
def test_sizes_take_units(load, text, size):
    assert load(f"limits:\n  max_body_bytes: {text}").limits.max_body_bytes == size


def test_caches_are_private_once_there_are_tenants(load):
    def salts(text):
        return [tenant.cache_salt for tenant in load(text).resolved_tenants().values()]

    tenants = "tenants: {a: {api_keys: [ka]}, b: {api_keys: [kb], cache_salt: No}}"
    assert salts(tenants) == [True, False]
    assert salts(f"tenant_defaults: {{cache_salt: pepper}}\n{tenants}") == ["pepper", False]
    assert salts("{tenant_header: t, tenants: {a: {}}}") == [True]
    assert salts("{}") == [None]


def test_no_secret_is_shown_by_repr_or_dump(load):
    settings = load("""
        upstreams: [{url: "http://h", api_key: SECRET1}]
        store: {url: "valkey://:SECRET2@h"}
        tenants: {a: {api_keys: [SECRET3], cache_salt: SECRET4}}
    """)
    tenant = settings.resolved_tenants()["a"]
    shown = f"{settings!r} {settings} {settings.model_dump_json()} {tenant!r}"
    for secret in ("SECRET", key_digest("SECRET3"), tenant.cache_salt):
        assert secret not in shown
    assert settings.store.url.get_secret_value() == "redis://:SECRET2@h"
    assert settings.upstreams[0].api_key.get_secret_value() == "SECRET1"


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("tokens_per_min: 5", "tokens_per_min: unknown key; did you mean tokens_per_minute?"),
        ("Max-Concurrent: 5", "Max-Concurrent: unknown key; did you mean max_concurrent?"),
        ("overload_status: 429", "overload_status: unknown key; check the indentation"),
        ("priority: high", "priority: must be 'interactive', 'standard' or 'batch'"),
        ("tokens_per_minute: 200.000", "tokens_per_minute: must be a whole number"),
        ("tokens_per_minute: 0", "tokens_per_minute: must be greater than 0"),
        ("max_concurrent: true", "max_concurrent: must be a whole number"),
        ("max_kv_share: 50", "max_kv_share: must be less than or equal to 1"),
        ("weight: 1,5", "weight: must be a plain number"),
        ("weight: nan", "weight: must be a finite number"),
        ("max_wait_seconds: 4s", "max_wait_seconds: must be a plain number"),
        ("models: []", "models: is empty"),
    ],
)
def test_a_bad_value_is_named_with_its_line(refusal, line, expected):
    message = refusal(tenant_file("api_keys: [k]", line))
    assert message.startswith(f"kvgate.yaml, line 4: tenants.a.{expected}")
    assert "\n" not in message


@pytest.mark.parametrize(
    ("key", "cause"),
    [
        ("''", "is empty"),
        ("~", "is empty"),
        ("env:BLANK", "the variable BLANK is empty"),
        ("env:NOT_THERE", "the variable NOT_THERE is not set"),
        ("env:sk-SECRET", "the variable that it names is not set"),
        ("env: BLANK", "must be text, with no space after the colon"),
        ("'${SECRET}'", "is not expanded as in a shell"),
        ("file:absent", "cannot read absent: No such file"),
        ("file:blank", "blank is empty"),
        ("sha256:SECRET", "sha256: must be followed by 64 hex digits"),
        (f"sha256:{key_digest('')}", "is the hash of an empty key"),
        ("“SECRET”", "must be one key in plain ASCII"),
        ("SECRET SECRET", "must be one key in plain ASCII"),
    ],
)
def test_a_key_that_cannot_work_is_refused(refusal, tmp_path, monkeypatch, key, cause):
    monkeypatch.setenv("BLANK", " ")
    (tmp_path / "blank").write_text("\n")
    message = refusal(tenant_file(f"api_keys: [k, {key}]"))
    assert message.startswith(f"kvgate.yaml, line 3: tenants.a.api_keys[1]: {cause}")
    assert "SECRET" not in message


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ("tenant: {}", "tenant: unknown key; did you mean tenants?"),
        ("port: 80", "it belongs under listen or under admin"),
        ("version: 2", "version: must be 1"),
        ("overload_status: 500", "overload_status: must be 503 or 429"),
        ("listen: {host: 'h:80'}", "listen.host: must be a host name or an address"),
        ("listen: {port: 8081}", "admin.port: is 8081, and so is listen.port"),
        ("limits: {max_body_bytes: '1,5 GiB'}", "limits.max_body_bytes: must be a size"),
        ("upstreams: [{name: a}]", "upstreams[0].url: is required"),
        ("upstreams: ['ftp://h']", "upstreams[0].url: must start with http://"),
        ("upstreams: ['http://h:SECRET']", "upstreams[0].url: must be a URL"),
        ("upstreams: ['http://u:SECRET@h']", "upstreams[0].url: must not hold a user"),
        ("upstreams: ['h:1', 'http://h:1/v1']", "upstreams[1].url: repeats upstreams[0].url"),
        ("upstreams: [{url: a, name: x}, {url: b, name: x}]", "upstreams[1].name: repeats"),
        ("store: {url: 'http://:SECRET@h'}", "store.url: must start with redis://"),
        ("store: {url: 'redis://:SECRET/x@h'}", "store.url: must be a URL"),
        ("store: {url: 'redis://h?db=SECRET'}", "store.url: has an option after ?"),
        ("models: {a: {chat_template: absent}}", "models.a.chat_template: cannot read 'absent'"),
        ("models: {a: {tokenizer: ./absent}}", "models.a.tokenizer: there is no folder absent"),
        ("models: {a: {aliases: [x]}, b: {aliases: [x]}}", "already names the model a"),
        ("tenant_header: x-team", "tenant_header: needs tenants"),
        ("tenant_defaults: {api_keys: [SECRET]}", "it belongs under admin or under tenants"),
        ("tenants: {a: }", "tenants.a: needs api_keys"),
        ("tenants: {a: SECRET}", "tenants.a: must hold `key: value` entries"),
        ("tenants: {'': {api_keys: [k]}}", "is empty"),
        ("tenants: {a: {api_keys: k, sk-SECRET}}", "unknown key under tenants.a"),
        ("tenants: {a: {api_keys: [SECRET]}, b: {api_keys: [SECRET]}}", "a key of the tenant a"),
    ],
)
def test_unusable_settings_say_why(refusal, content, expected):
    message = refusal(content)
    assert message.startswith("kvgate.yaml")
    assert expected in message
    assert "SECRET" not in message


def test_all_faults_are_listed_at_once(refusal):
    message = refusal("mode: loud\nlisten:\n  port: 70000\n")
    assert [line.split(": ")[:2] for line in message.splitlines()] == [
        ["kvgate.yaml, line 1", "mode"],
        ["kvgate.yaml, line 3", "listen.port"],
    ]


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("allowed_origins: app.example", "a scheme and a host"),
        ("allowed_origins: [https://app.example/page]", "with no path"),
        ("extra_routes: v1/audio", "starts with /"),
        ("limits: {max_memory_bytes: 64MiB}", "4 times max_body_bytes"),
    ],
)
def test_a_bad_origin_route_or_budget_is_named(load, text, cause):
    with pytest.raises(SettingsError, match=cause):
        load(text)


@pytest.mark.parametrize(
    ("text", "mebibytes"),
    [("{}", 256), ("limits: {max_body_bytes: 100MiB}", 800)],
)
def test_the_memory_budget_covers_the_sizes_that_were_set(load, text, mebibytes):
    assert load(text).max_memory_bytes == mebibytes << 20
