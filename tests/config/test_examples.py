"""The files in config/ that an operator copies: they fit their schemas, and kvgate loads them."""

import re
import shutil
import subprocess
import sys
from pathlib import Path

import kubernetes_validate
import pytest
import yaml

from kvgate.cli.process import EXIT_BAD_INPUT
from kvgate.settings import Settings, load_settings

CONFIG = Path(__file__).parents[2] / "config"
EXIT_SECONDS = 10  # after a drain, for last words and saving usage
COMPOSE = CONFIG / "compose.yaml"
UNIT = CONFIG / "kvgate.service"
RESOURCES = {
    f"{resource['kind']}/{resource['metadata']['name']}": resource
    for path in sorted((CONFIG / "kubernetes").glob("*.yaml"))
    for resource in yaml.safe_load_all(path.read_text())
}
KUBERNETES_VERSION = "1.37"


def load(text, folder):
    (folder / "kvgate.yaml").write_text(text)
    return load_settings(folder / "kvgate.yaml")


def test_the_example_loads():
    tenants = load_settings(CONFIG / "kvgate.yaml").resolved_tenants().values()
    assert [tenant.priority for tenant in tenants] == ["interactive", "standard", "batch"]


def test_the_example_loads_with_every_option_switched_on(tmp_path, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "key")
    (tmp_path / "chat.jinja").touch()
    text = re.sub(r"(?m)^( *)#(?=[a-z-]|  +\S+:)", r"\1", (CONFIG / "kvgate.yaml").read_text())
    settings = load(text, tmp_path)
    assert [upstream.discover for upstream in settings.upstreams] == [None, "dns", None]
    assert [model.aliases for model in settings.models.values()] == [("gpt-4o",)]
    assert not settings.resolved_tenants()["nightly"].cache_salt
    assert (settings.root_path, len(settings.admin.api_keys)) == ("/llm", 1)


def test_the_compose_file_fits_its_schema():
    check = [sys.executable, "-m", "check_jsonschema", "--builtin-schema", "vendor.compose-spec"]
    result = subprocess.run([*check, COMPOSE], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


def test_compose_gives_the_proxies_a_store_and_time_to_drain(tmp_path, monkeypatch):
    monkeypatch.setenv("KVGATE_APP_KEY", "sk-app")
    compose = yaml.safe_load(COMPOSE.read_text())
    settings = load(compose["configs"]["kvgate"]["content"], tmp_path)
    assert settings.store
    for name in ("proxy-a", "proxy-b"):
        grace = compose["services"][name]["stop_grace_period"]
        assert int(grace.removesuffix("s")) >= settings.timeouts.drain_seconds + EXIT_SECONDS


@pytest.mark.parametrize("name", RESOURCES)
def test_a_manifest_fits_its_schema(name):
    kubernetes_validate.validate(RESOURCES[name], KUBERNETES_VERSION, strict=True)


def test_the_schema_check_catches_a_misspelt_key():
    service = RESOURCES["Service/vllm"] | {"spec": {"clusterIp": "None"}}
    with pytest.raises(kubernetes_validate.ValidationError, match="clusterIp"):
        kubernetes_validate.validate(service, KUBERNETES_VERSION, strict=True)


def test_the_manifests_agree_with_the_settings(tmp_path):
    (tmp_path / "app").write_text("sk-app")
    text = RESOURCES["ConfigMap/kvgate"]["data"]["kvgate.yaml"]
    settings = load(text.replace("/etc/kvgate-keys", str(tmp_path)), tmp_path)
    pod = RESOURCES["Deployment/kvgate"]["spec"]["template"]["spec"]
    (container,) = pod["containers"]

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert ports == {"http": settings.listen.port, "admin": settings.admin.port}
    pre_stop_seconds = int(container["lifecycle"]["preStop"]["exec"]["command"][-1])
    after_signal_seconds = pod["terminationGracePeriodSeconds"] - pre_stop_seconds
    assert after_signal_seconds >= settings.timeouts.drain_seconds + EXIT_SECONDS
    assert (settings.upstreams[0].name, settings.upstreams[0].discover) == ("vllm:8000", "dns")
    assert RESOURCES["Service/vllm"]["spec"]["clusterIP"] == "None"


def test_the_autoscaler_scales_vllm_with_a_behaviour_that_kubernetes_accepts():
    spec = yaml.safe_load((CONFIG / "kubernetes" / "autoscaling" / "keda.yaml").read_text())["spec"]
    target = RESOURCES[f"Deployment/{spec['scaleTargetRef']['name']}"]
    autoscaler = {  # as KEDA would make it
        "apiVersion": "autoscaling/v2",
        "kind": "HorizontalPodAutoscaler",
        "metadata": target["metadata"],
        "spec": {
            "scaleTargetRef": {"kind": target["kind"], **spec["scaleTargetRef"]},
            "minReplicas": spec["minReplicaCount"],
            "maxReplicas": spec["maxReplicaCount"],
            **spec["advanced"]["horizontalPodAutoscalerConfig"],
        },
    }
    kubernetes_validate.validate(autoscaler, KUBERNETES_VERSION, strict=True)


def test_the_pod_monitor_finds_the_proxies_under_the_job_that_the_alerts_name():
    monitor = CONFIG / "kubernetes" / "monitoring" / "podmonitor.yaml"
    spec = yaml.safe_load(monitor.read_text())["spec"]
    pod = RESOURCES["Deployment/kvgate"]["spec"]["template"]
    labels, (container,) = pod["metadata"]["labels"], pod["spec"]["containers"]
    assert spec["selector"]["matchLabels"] == labels
    alerts = (CONFIG / "monitoring" / "alerts.yaml").read_text()
    assert f'up{{job="{labels[spec["jobLabel"]]}"}}' in alerts
    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    assert [ports[each["port"]] for each in spec["podMetricsEndpoints"]] == [Settings().admin.port]


@pytest.mark.skipif(not shutil.which("systemd-analyze"), reason="systemd is not installed")
@pytest.mark.parametrize(("key", "is_sound"), [("KillMode", True), ("KilMode", False)])
def test_systemd_has_no_complaint_about_the_unit(tmp_path, key, is_sound):
    text = UNIT.read_text().replace("/opt/kvgate/bin", str(Path(sys.executable).parent))
    (unit := tmp_path / UNIT.name).write_text(text.replace("KillMode", key))
    result = subprocess.run(["systemd-analyze", "verify", unit], capture_output=True, text=True)
    # A key that it does not know is only a warning.
    assert (result.returncode == 0 and UNIT.name not in result.stderr) == is_sound, result.stderr


def test_the_unit_allows_for_a_drain_and_for_every_connection():
    values, settings = dict(re.findall(r"(?m)^(\w+)=(.*)", UNIT.read_text())), Settings()
    assert int(values["TimeoutStopSec"]) >= settings.timeouts.drain_seconds + EXIT_SECONDS
    assert int(values["LimitNOFILE"]) > 2 * settings.max_connections
    assert int(values["RestartPreventExitStatus"]) == EXIT_BAD_INPUT


@pytest.mark.parametrize("name", ["vllm", "kvgate-store"])
def test_only_kvgate_can_reach_what_stands_behind_it(name):
    def labels(deployment):
        return RESOURCES[f"Deployment/{deployment}"]["spec"]["template"]["metadata"]["labels"]

    policy = RESOURCES[f"NetworkPolicy/{name}"]["spec"]
    assert policy["podSelector"]["matchLabels"] == labels(name)
    assert [rule["from"] for rule in policy["ingress"]] == [
        [{"podSelector": {"matchLabels": labels("kvgate")}}]
    ]
