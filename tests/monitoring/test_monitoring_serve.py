"""`serve`, before plain clients, awkward ones and a real Prometheus."""

import json
import re
import shutil
import socket
from contextlib import ExitStack, suppress

import pytest
from support import DEPS, EXAMPLES, GIB, MIB, OUT_OF_MEMORY, ROOT, VRAMCAP, wait_until
from support.groups import (
    SERVERS,
    background,
    get,
    kill,
    only_group,
    over_seconds,
    reserved_port,
    serving,
)

SHARED = {"group": "team", "limit": "1GiB"}
DEPLOY = ROOT / "examples/deploy"


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=30)


def samples(server):
    status, text = get(server.port, "/metrics")
    assert status == 200
    lines = (line.rpartition(" ") for line in text.splitlines() if not line.startswith("#"))
    return {series: int(value) for series, _, value in lines}


def test_metrics_follow_the_card_and_end_with_the_group(bench):
    with serving(bench) as server:
        program = bench.capped(**SHARED)
        program.free(program.alloc(GIB))
        program.alloc(300 * MIB)
        assert program.try_alloc(GIB) == OUT_OF_MEMORY
        labels = f'device="{only_group(bench)["devices"][0]["uuid"]}",group="team"'
        expected = {
            f"vramcap_used_bytes{{{labels}}}": bench.judge.figure("used"),
            f"vramcap_peak_bytes{{{labels}}}": bench.judge.figure("peak"),
            f"vramcap_limit_bytes{{{labels}}}": GIB,
            f"vramcap_refusals_total{{{labels}}}": 1,
            f'vramcap_used_by_kind_bytes{{{labels},kind="plain"}}': 300 * MIB,
            'vramcap_members{group="team"}': 1,
            'vramcap_healthy{group="team"}': 1,
        }
        scraped = samples(server)
        assert {series: scraped.get(series) for series in expected} == expected
        only_with_a_queue = {
            "vramcap_line_bytes",
            "vramcap_queued_reserve_bytes",
            "vramcap_stepped_aside_timestamp_seconds",
        }
        manual = (ROOT / "docs/monitoring.md").read_text()
        documented = set(re.findall(r"`(vramcap_\w+)`", manual))
        expected = documented - only_with_a_queue - {"vramcap_user_budget_bytes"}
        assert {series.partition("{")[0] for series in scraped} == expected
        kill(program)
        assert not any("team" in series for series in samples(server))


def test_healthz_gives_503_with_the_reason(bench):
    with serving(bench, "--refusals", "1") as server:
        assert get(server.port, "/healthz") == (200, "no groups\n")
        status, reason = get(server.port, "/healthz?group=team")
        assert status == 503 and "no such group" in reason
        failing = bench.capped(**SHARED)
        bench.capped(group="café@1")
        assert get(server.port, "/healthz?group=team") == (200, "team: healthy\n")
        over_seconds(1, lambda: failing.try_alloc(2 * GIB))
        for path in "/healthz", "/healthz?group=team":
            status, reason = get(server.port, path)
            assert status == 503 and "team: unhealthy: unrecovered refusals" in reason
        assert get(server.port, "/healthz?group=team", "HEAD") == (503, "")
        assert get(server.port, "/healthz?group=caf%C3%A9%401") == (200, "café@1: healthy\n")


def test_a_damaged_group_is_unhealthy_and_spoils_no_scrape(bench):
    bench.capped(**SHARED)
    (bench.state_dir / "broken").mkdir(mode=0o700)
    (bench.state_dir / "broken/x.ledger").touch(mode=0o600)
    with serving(bench) as server:
        scraped = samples(server)
        assert scraped['vramcap_healthy{group="broken"}'] == 0
        assert scraped['vramcap_healthy{group="team"}'] == 1


def test_other_requests_get_their_own_status(bench):
    with serving(bench) as server:
        assert get(server.port, "/")[0] == 404
        assert get(server.port, "/metrics", "POST")[0] == 405
        for query in "grop=a", "group=", "group=../x", "group=a%0Ab", "group=a&group=b":
            assert get(server.port, f"/healthz?{query}")[0] == 400


@pytest.mark.parametrize(
    ("sent", "status"),
    [
        (b"\x00\xff garbage\r\n\r\n", b"400"),
        (b"GET /metrics HTTP/1.1\r\nX: " + b"x" * 20_000, b"431"),
        (b"POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\nx", b"405"),
    ],
    ids=["malformed", "oversized", "endless body"],
)
def test_a_bad_request_is_turned_away(bench, sent, status):
    with serving(bench) as server, connect(server) as client:
        client.sendall(sent)
        assert client.recv(12).split()[1] == status
        assert get(server.port, "/healthz")[0] == 200


@pytest.mark.parametrize("descriptors", [64, 1024])
def test_a_crowd_of_idle_and_slow_clients_stalls_nothing(bench, descriptors):
    bench.capped(**SHARED)
    launcher = ["sh", "-c", f'ulimit -n {descriptors} && exec "$@"', "sh"]
    with serving(bench, launcher=launcher) as server, ExitStack() as clients:
        for number in range(400):
            client = clients.enter_context(connect(server))
            if number % 2:
                client.sendall(b"GET /metrics HTTP/1.1\r\nX: ")
            if number % 50 == 49:
                assert get(server.port, "/healthz?group=team") == (200, "team: healthy\n")


def test_a_client_that_trickles_is_dropped(bench):
    with serving(bench) as server, connect(server) as client:
        client.sendall(b"GET /metrics HTTP/1.1\r\nX: ")

        def is_dropped():
            with suppress(ConnectionError):
                return client.sendall(b"x")
            return True

        wait_until(is_dropped)


def test_serve_names_a_taken_port_and_ends_on_sigterm(bench):
    assert "[default: 127.0.0.1:" in " ".join(bench.vramcap("serve", "--help").stdout.split())
    with serving(bench) as server:
        second = bench.vramcap("serve", "--listen", f"127.0.0.1:{server.port}")
        assert second.returncode == 125 and "in use" in second.stderr
        server.terminate()
        assert server.wait(30) == 0


@pytest.mark.skipif(not shutil.which("apt-get"), reason="promtool is fetched from Debian")
def test_promtool_accepts_the_metrics_and_the_examples(bench):
    bench.capped(**SHARED).alloc(GIB)
    with serving(bench) as server:
        metrics = get(server.port, "/metrics")[1]
    for check in ["metrics"], ["config", DEPLOY / "prometheus.yml"]:
        checked = bench.execute(DEPS / "promtool/usr/bin/promtool", "check", *check, input=metrics)
        assert checked.returncode == 0, checked.stdout + checked.stderr


def test_prometheus_fires_the_example_alert_during_the_pool_growth_replay(bench):
    def ask(path):
        with suppress(OSError):
            status, body = get(port, f"/api/v1/{path}")
            return status == 200 and json.loads(body)["data"]

    def firing():
        alerts = ask("alerts")["alerts"]
        return [alert["labels"] for alert in alerts if alert["state"] == "firing"]

    with reserved_port() as port, serving(bench) as server:
        config = (DEPLOY / "prometheus.yml").read_text()
        config = config.replace(":9479", f":{server.port}").replace("15s", "250ms")
        (bench.folder / "prometheus.yml").write_text(config)
        shutil.copy(DEPLOY / "alerts.yml", bench.folder)
        with background(bench, SERVERS / "prometheus", f"--web.listen-address=127.0.0.1:{port}"):
            wait_until(lambda: (ask("query?query=vramcap_build_info") or {}).get("result"), 90)
            assert firing() == []
            replay = [EXAMPLES / "replay", "pool-growth", "--requests", 200, "--serve-for", 120]
            with background(bench, VRAMCAP, "run", "--group", "triton", "--limit", "8G", *replay):
                (alert,) = wait_until(firing, 90)
                assert (alert["alertname"], alert["group"]) == ("VramcapUnhealthy", "triton")
                assert get(server.port, "/healthz?group=triton")[0] == 503
                assert bench.judge.figure("peak") <= 8 * GIB
            wait_until(lambda: not firing())


def test_members_are_a_bounded_metric_by_label(bench):
    for number in range(20):
        bench.capped(group="team/job", limit="1GiB", label=f'"{number}\n').alloc(2 * MIB)
    with serving(bench) as server:
        text = get(server.port, "/metrics")[1]
    for group in "team", "team/job":
        series = re.findall(
            rf'^vramcap_member_used_bytes{{.*group="{group}".*}} (\d+)$', text, re.MULTILINE
        )
        assert len(series) == 16 + 1 and sum(map(int, series)) == bench.judge.figure("used")
