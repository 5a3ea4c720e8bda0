import urllib.request

from prometheus_client.parser import text_string_to_metric_families


def test_prometheus_client_finds_one_typed_family_for_each_name(spawn):
    server = spawn("rankstore", "serve", "--listen", "127.0.0.1:0", "--admin", "127.0.0.1:0")
    server.line()
    url = server.line().removeprefix("admin on ")
    without_proxy = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with without_proxy.open(f"{url}/metrics") as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    kinds = {family.name: family.type for family in families}
    assert len(kinds) == len(families)
    assert set(kinds.values()) == {"gauge", "counter"}
    assert kinds["rankstore_connections"] == "gauge"
    assert kinds["rankstore_accepted_connections"] == "counter"
