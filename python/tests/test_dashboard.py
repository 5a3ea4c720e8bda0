"""`rankstore dashboard`: its page in a real browser, and its metrics."""

import json
import os
import re
import subprocess
import urllib.error
import urllib.request
from html.parser import HTMLParser

import pytest
from agents import places, python, shell
from prometheus_client.parser import text_string_to_metric_families
from support import PATIENCE, ROOT, eventually

import rankstore

MARKUP = "<img src=x onerror=\"document.title='ran'\"><script>document.title='ran'</script>&amp;"
ID = 'a"b\\<i>c'


class Dom(HTMLParser):
    def __init__(self, html):
        super().__init__()
        self.elements, self.text = [], ""
        self.feed(html)

    def handle_starttag(self, tag, attributes):
        self.elements.append({"tag": tag, **dict(attributes)})

    def handle_data(self, text):
        self.text += text

    def titles(self, tag):
        return [one["title"] for one in self.elements if one["tag"] == tag and "title" in one]


@pytest.fixture
def host(network):
    """The browser gets a network with no way out, and so does all that it talks to."""
    return network.add("box")


def browse(host, url, *flags):
    """Gives the page as Chromium has it after it has loaded."""
    command = [os.environ["RANKSTORE_TEST_CHROMIUM"], "--headless", "--disable-gpu", "--dump-dom"]
    # In the host's namespaces any user is root, as whom Chromium has no sandbox.
    command += ["--no-sandbox", "--no-proxy-server", "--disable-background-networking"]
    command += ["--user-data-dir=browser", *flags, url]
    done = subprocess.run([*host.entering, *command], capture_output=True, timeout=PATIENCE)
    assert done.returncode == 0, done.stderr.decode()
    return Dom(done.stdout.decode())


def start_dashboard(spawn, url, *flags):
    line = spawn("rankstore", "dashboard", url, *flags).line()
    assert line.startswith("listening on http://127.0.0.1:")
    return line.removeprefix("listening on ")


def fetch(url, **options):
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(urllib.request.Request(url, **options)) as page:
        return page.read().decode()


def test_the_page_shows_nodes_and_attempts_and_markup_stays_text(host):
    url = host.spawn("rankstore", "serve").line().removeprefix("listening on ")
    worker = python(
        f"import os, time\nif os.environ['RANKSTORE_ATTEMPT'] + os.environ['RANK'] == '11':\n"
        f"    raise ValueError({MARKUP!r})\ntime.sleep(600)"
    )
    line = ["--nnodes=2", "--max-restarts=3", f"--rdzv-id={ID}", f"--rdzv-endpoint={url}"]
    for node, text in [(1, "1 of at least"), (2, "running, attempt 2"), (3, "Spares")]:
        host.spawn("rankstore", "run", *line, f"--local-addr=127.0.0.{node}", *worker)
        eventually(lambda text=text: text in host.shell(f"rankstore status {url}"))
    page = start_dashboard(host.spawn, url)

    dom = browse(host, page)
    cause = f"worker_failed: rank 1 (127.0.0.2) exited with 1: ValueError: {MARKUP}"
    assert dom.text.strip().startswith("rankstore") and ID in dom.text and cause in dom.text
    assert f"{url}, as of " in dom.text
    assert dom.titles("b") == [f"attempt 1, {cause}", "attempt 2, no end so far"]
    nodes = ["127.0.0.1, rank 0, running", "127.0.0.2, rank 1, running", "127.0.0.3, spare"]
    assert dom.titles("i") == nodes
    loaded = [(one["tag"], one["src"]) for one in dom.elements if "src" in one]
    assert loaded == [("script", "refresh.js")]

    # The page's own script has fetched it again, and put that in its place.
    relay = host.spawn(*python(COUNTS_LOADS)[1:], page).line()
    refreshed = browse(host, relay, "--virtual-time-budget=4000")
    assert "as of load 2" in refreshed.text
    assert cause in refreshed.text and refreshed.titles("i") == nodes


COUNTS_LOADS = """
import http.server, itertools, re, sys, urllib.request
loads, opener = itertools.count(1), urllib.request.build_opener(urllib.request.ProxyHandler({}))
class Relay(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        page = opener.open(sys.argv[1] + self.path)
        body = re.sub(rb"as of \\S+Z", lambda _: b"as of load %d" % next(loads), page.read())
        self.send_response(200)
        for name in "Content-Type", "Content-Security-Policy":
            self.send_header(name, page.headers.get(name, ""))
        self.end_headers()
        self.wfile.write(body)
server = http.server.ThreadingHTTPServer(("127.0.0.1", 0), Relay)
print(f"http://127.0.0.1:{server.server_port}/", flush=True)
server.serve_forever()
"""

ENLARGES = """
import json, sys, time, rankstore
store, key = rankstore.open(sys.argv[1]), "membership/v1/record/torchrun/large"
terms = {"min": 12500, "max": 12500, "ttl_ms": 600000, "has_leases": True}
formed = {"number": 1, "list": "l", "size": 12500}
keys = "membership/v1/14/torchrun/large/"
for node in range(12500):
    ranks = [8 * node, 8 * node + 7]
    seat = {"member": str(node), "label": f"node-{node}", "note": {"ranks": ranks}}
    store.set(f"{keys}0/1/l/seat/{node}", json.dumps(seat))
    if node != 9000:
        store.acquire_lease(f"{keys}alive/{node}", "", 600)
record = {"origin": "o", "version": 1, "terms": terms, "watcher": "0", "round": "r"}
store.set(key, json.dumps({**record, "formed": formed}))
print("ready", flush=True)
time.sleep(600)
"""


def test_at_12500_nodes_the_page_is_small_and_names_the_odd_one(host):
    url = host.spawn("rankstore", "serve").line().removeprefix("listening on ")
    # One process writes the seats and holds the leases of so many agents.
    host.spawn(*python(ENLARGES)[1:], f"{url}?serve=false").line()
    dom = browse(host, start_dashboard(host.spawn, url))
    assert len(dom.titles("i")) == 12500 and len(dom.elements) < 12600
    assert dom.titles("i")[9000] == "node-9000, ranks 72000-72007, silent"
    assert "1 silent: node-9000" in dom.text and "12499 running" in dom.text


def samples(page):
    families = text_string_to_metric_families(fetch(f"{page}/metrics"))
    return {
        (sample.name.removeprefix("rankstore_"), *sample.labels.values()): sample.value
        for family in families
        for sample in family.samples
    }


@pytest.mark.parametrize("scheme", ["tcp", "redis", "etcd", "file", "sqlite"])
def test_metrics_follow_a_job_on_any_backend(job, url_of, spawn, scheme):
    job.url = url_of(scheme)
    rankstore.open(job.url).close()
    page = start_dashboard(spawn, job.url, "--listen", "127.0.0.1:0")
    assert samples(page) == {("dashboard_store_up",): 1}

    worker = f"[ $RANKSTORE_ATTEMPT = 1 ] && exit 3; echo up; {job.idles}"
    agent = job.agent(f"--rdzv-id {ID} --max-restarts 3", *shell(worker))
    assert places([agent]) == ["up"]
    spare = job.agent(f"--rdzv-id {ID} --max-restarts 3", *shell(worker), node=2)
    found = eventually(lambda: (found := samples(page))["job_spares", ID] and found)
    assert found.pop(("job_lost_seconds_total", ID)) > 0
    assert {name: value for name, value in found.items() if value} == {
        ("dashboard_store_up",): 1,
        ("job_state", ID, "running"): 1,
        ("job_attempt", ID): 2,
        ("job_attempts_total", ID, "worker_failed"): 1,
        ("job_restarts_left", ID): 2,
        ("job_nodes", ID, "running"): 1,
        ("job_spares", ID): 1,
    }
    job.finish([agent, spare])
    eventually(lambda: samples(page)["job_state", ID, "succeeded"])
    alerts = set(re.findall(r"rankstore_(\w+)", (ROOT / "deploy/alerts.yaml").read_text()))
    assert alerts <= {name for name, *_ in found | samples(page)}


def test_it_only_reads_and_says_when_its_store_is_away(restartable, spawn):
    store = restartable("tcp")
    page = start_dashboard(spawn, store.url, "--listen", "http://127.0.0.1:0/", "--timeout=1")
    for code, options in [(405, {"method": "POST"}), (403, {"headers": {"Host": "site.example"}})]:
        with pytest.raises(urllib.error.HTTPError, match=str(code)):
            fetch(page, **options)
    store.kill()
    assert samples(page) == {("dashboard_store_up",): 0}
    assert "The store cannot be read" in fetch(page)
    store.restart_empty(away_for=0)
    eventually(lambda: "cannot be read" not in fetch(page))
    assert json.loads(subprocess.getoutput(f"rankstore keys {store.url} --json")) == []
