"""The files in `deploy`. Where they run on this machine, their addresses become free ports."""

import os
import re
import shutil
import sys
from pathlib import Path

import yaml
from support import ROOT

import rankstore

DEPLOY, TRAIN = ROOT / "deploy", Path(__file__).with_name("train.py")
FETCH = """
import sys, urllib.request as request
print(request.build_opener(request.ProxyHandler({})).open(sys.argv[1]).read().decode().strip())
"""


def serve(spawn, command, variables):
    """Gives the store's address and the admin port's, by the ports that they were to have."""
    ports = {
        name: variables[name].split(":")[1] for name in ("RANKSTORE_LISTEN", "RANKSTORE_ADMIN")
    }
    server = spawn(*command, **variables | dict.fromkeys(ports, "127.0.0.1:0"))
    return {int(port): server.line().split("://")[1] for port in ports.values()}


def variables_of(container):
    """As Kubernetes would fill them in, with a secret that was made as the manifest says."""

    def value(source):
        if "fieldRef" in source:
            return "c0ffee"
        made = "generic {name} --from-file={key}=".format(**source["secretKeyRef"])
        assert made in read("kubernetes.yaml")
        return "0123456789abcdef\n"

    return {it["name"]: it.get("value") or value(it["valueFrom"]) for it in container["env"]}


def test_kubernetes(network, torchrun, tmp_path):
    deployment, service, job = yaml.safe_load_all(read("kubernetes.yaml"))
    template, name = deployment["spec"]["template"], service["metadata"]["name"]
    (server,), (exposed,) = template["spec"]["containers"], service["spec"]["ports"]
    ports = {port["name"]: port["containerPort"] for port in server["ports"]}
    assert service["spec"]["selector"] == template["metadata"]["labels"]
    assert exposed["port"] == ports[exposed["targetPort"]]
    host = network.add("server")
    host.spawn("rankstore", *server["args"], **variables_of(server)).line()
    for probe in server["readinessProbe"]["httpGet"], server["livenessProbe"]["httpGet"]:
        url = f"http://{host.address}:{ports[probe['port']]}{probe['path']}"
        assert host.spawn(sys.executable, "-c", FETCH, url).finish() == ["ok"]

    (agent,) = job["spec"]["template"]["spec"]["containers"]
    variables = variables_of(agent)
    command = [
        re.sub(r"\$\((\w+)\)", lambda it: variables[it[1]], word) for word in agent["command"]
    ]
    shutil.copy(TRAIN, tmp_path / "train.py")

    def start_pod(number):
        pod = network.add(f"train-{number}")
        pod.know({pod.name: pod.address, name: host.address})
        return pod.spawn(*command, **variables)

    first, second = map(start_pod, range(job["spec"]["parallelism"]))
    assert first.line().startswith("weights") and first.finish() == second.finish()[1:]
    late = start_pod(2)
    assert late.finish() == [] and "has succeeded without this node" in late.errors()
    for line in (f"keys tcp://{host.address}:29500", f"status --json {host.address}:29501"):
        seen = network.add(f"stranger-{len(line)}").shell(f"rankstore {line} 2>&1 || true")
        assert "only with a token" in seen or '"prefixes":[]' in seen


def test_the_dockerfiles_command(spawn):
    lines = dict(re.findall(r"^(ENTRYPOINT|CMD|EXPOSE) (.*)", read("Dockerfile"), re.MULTILINE))
    words = " ".join(re.findall(r"^ENV (.*)", read("Dockerfile"), re.MULTILINE)).split()
    variables = dict(word.split("=") for word in words)
    command = yaml.safe_load(lines["ENTRYPOINT"]) + yaml.safe_load(lines["CMD"])
    on_loopback = dict.fromkeys(["RANKSTORE_LISTEN", "RANKSTORE_ADMIN"], "127.0.0.1:0")
    without_token = spawn(*command, **variables | on_loopback)
    assert without_token.finish(status=2) == [] and "RANKSTORE_TOKEN" in without_token.errors()
    served = serve(spawn, command, variables | {"RANKSTORE_TOKEN": "hunter2"})
    assert list(served) == list(map(int, lines["EXPOSE"].split()))
    assert rankstore.open(f"tcp://:hunter2@{served[29500]}").add("n", 1) == 1


def test_the_systemd_units_command(spawn, tmp_path):
    unit = read("rankstore.service").replace("#Environment", "Environment")
    unit = unit.replace("/var/lib/rankstore", str(tmp_path)).replace("/usr/local/bin/", "")
    command = re.search(r"^ExecStart=(.*)", unit, re.MULTILINE)[1].split()
    served = serve(spawn, command, dict(re.findall(r"^Environment=(\w+)=(.*)", unit, re.MULTILINE)))
    rankstore.open(f"tcp://{served[29500]}").set("k", "v")
    assert rankstore.open(f"sqlite://{tmp_path}/store").get("k") == b"v"


def read(name):
    return (DEPLOY / name).read_text()


def test_the_alerts_fire_when_they_should(spawn, tmp_path):
    def state(name):
        return f'rankstore_job_state{{job_id="7", state="{name}"}}'

    ended, attempts = 'rankstore_job_end_time_seconds{job_id="7"}', "rankstore_job_attempts_total"
    # Each series has a value for each minute, and is judged at the tenth.
    cases = [
        ("TrainingJobFailed", {state("failed"): "1x10", ended: "60x10"}),
        (None, {state("failed"): "1x10", ended: "-90000x10"}),
        ("TrainingJobAbandoned", {state("abandoned"): "0 1x9"}),
        (None, {state("abandoned"): "1x10"}),
        ("TrainingJobNotRunning", {state("forming"): "1x10"}),
        (None, {state("forming"): "0x7 1x2"}),
        ("TrainingJobStalled", {"rankstore_job_stalled_seconds": "0+60x10"}),
        (None, {"rankstore_job_stalled_seconds": "0x7 60 120 180"}),
        ("TrainingJobRestartsOften", {f'{attempts}{{cause="node_lost"}}': "0+1x10"}),
        (None, {f'{attempts}{{cause="grew"}}': "0+1x10"}),
        ("TrainingNodeNeedsALook", {'rankstore_job_nodes{state="bad"}': "1x10"}),
        ("RankstoreUnreadable", {"rankstore_dashboard_store_up": "0x10"}),
    ]

    def test(alert, series):
        firing = [{"labels": f'{{alertname="{alert}"}}', "value": 1}] if alert else []
        query = 'count by (alertname) (ALERTS{alertstate="firing"})'
        return {
            "interval": "1m",
            "input_series": [{"series": name, "values": values} for name, values in series.items()],
            "promql_expr_test": [{"expr": query, "eval_time": "10m", "exp_samples": firing}],
        }

    tests = {"rule_files": [str(DEPLOY / "alerts.yaml")], "tests": [test(*case) for case in cases]}
    (tmp_path / "tests.yaml").write_text(yaml.safe_dump(tests))
    spawn(os.environ["RANKSTORE_TEST_PROMTOOL"], "test", "rules", tmp_path / "tests.yaml").finish()
    (group,) = yaml.safe_load(read("alerts.yaml"))["groups"]
    assert [rule["alert"] for rule in group["rules"]] == [alert for alert, _ in cases if alert]
