"""A real Prometheus, with cluster/monitoring's config and queries, on a job that is training."""

import json
import os
import shutil
import socket
import subprocess
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest
import requests
import yaml

from tests.support.cli import write_config
from tests.support.clusters import ray_cluster
from tests.support.processes import Command

MONITORING = Path(__file__).parents[3] / "cluster" / "monitoring"
NODE = "127.0.0.2"
pytestmark = pytest.mark.skipif(not shutil.which("prometheus"), reason="Prometheus is absent")


class Exporters(BaseHTTPRequestHandler):
    """Stands in for dcgm-exporter and node_exporter. No rank is on GPU 7."""

    def do_GET(self):
        self.send_response(200)
        self.end_headers()
        lines = [f'DCGM_FI_DEV_GPU_UTIL{{gpu="{gpu}"}} 90\n' for gpu in (0, 1, 7)]
        lines.append(f"node_netstat_Tcp_RetransSegs {time.monotonic()}\n")
        self.wfile.write("".join(lines).encode())

    def log_message(self, *_):
        pass


def write_targets(folder, address):
    """Ray's own list of nodes, less the head, where no stand-in listens."""
    from ray._private.metrics_agent import PrometheusServiceDiscoveryWriter

    (writer := PrometheusServiceDiscoveryWriter(address, str(folder))).write()
    (group,) = json.loads((file := Path(writer.get_target_file_name())).read_text())
    group["targets"] = [target for target in group["targets"] if target.startswith(f"{NODE}:")]
    file.write_text(json.dumps([group]))


@contextmanager
def prometheus(folder):
    """Gives a function from a dashboard's query to its series."""
    with HTTPServer((NODE, 0), Exporters) as exporters, requests.Session() as session:
        threading.Thread(target=exporters.serve_forever, args=(0.02,), daemon=True).start()
        text = (MONITORING / "prometheus.yml").read_text().replace("/tmp/ray", str(folder))
        text = text.replace("/etc/prometheus/ray_token", os.environ["RAY_AUTH_TOKEN_PATH"])
        settings = yaml.safe_load(text) | {"global": {"scrape_interval": "1s"}}
        for job in settings["scrape_configs"]:
            for rule in job["relabel_configs"]:
                if rule["target_label"] == "__address__":
                    rule["replacement"] = f"$1:{exporters.server_port}"
        (folder / "prometheus.yml").write_text(yaml.safe_dump(settings))
        with socket.create_server(("127.0.0.1", 0)) as free:
            address = f"127.0.0.1:{free.getsockname()[1]}"
        session.trust_env = False

        def ask(query):
            query = query.replace("$run", "watched").replace("$hold", "2m")
            with suppress(requests.ConnectionError):
                answer = session.get(f"http://{address}/api/v1/query", params={"query": query})
                if answer.status_code != 503:  # Still starting.
                    assert answer.ok, answer.text
                    return answer.json()["data"]["result"]
            return []

        flags = ["--config.file=prometheus.yml", "--storage.tsdb.path=data"]
        command = ["prometheus", *flags, f"--web.listen-address={address}"]
        with subprocess.Popen(command, cwd=folder) as server:
            try:
                yield ask
            finally:
                server.kill()
                exporters.shutdown()


def queries_by_row():
    rows = {}
    for panel in json.loads((MONITORING / "dashboard.json").read_text())["panels"]:
        if panel["type"] == "row":
            queries = rows[panel["title"].split()[0]] = []
        queries.extend(target["expr"] for target in panel.get("targets", []))
    return rows


@pytest.mark.slow
def test_the_dashboards_queries_show_a_running_job(make_config, tmp_path, monkeypatch):
    import ray

    monkeypatch.setenv("RAY_metrics_report_interval_ms", "500")
    endless = ["train.steps=1000000", "train.eval_every=20", "train.patience=null"]
    config = make_config("name=watched", "parallel.workers=2", *endless)
    path, rows = write_config(config, tmp_path / "c.yaml"), queries_by_row()
    expected = [*rows["Training"], *rows["Ranks"], rows["GPUs"][0], rows["Network"][-1]]
    with ray_cluster(metrics=True) as nodes:
        nodes.add(2)
        write_targets(tmp_path, ray.get_runtime_context().gcs_address)
        with prometheus(tmp_path) as ask, Command("train", path, folder=tmp_path) as command:

            def all_answer():
                time.sleep(0.5)
                return all(map(ask, expected)) and len(ask(rows["Ranks"][0])) == 2

            command.wait_until(all_answer)
            found = {query: ask(query) for queries in rows.values() for query in queries}

    def labels(query, *names):
        return sorted(tuple(one["metric"][name] for name in names) for one in found[query])

    assert labels(rows["Ranks"][0], "run", "rank", "node") == [("watched", r, NODE) for r in "01"]
    assert {gpu for (gpu,) in labels(rows["GPUs"][0], "gpu")} == {"0", "1"}
    (series,) = found[rows["Training"][0]]
    assert 0 < float(series["value"][1]) < 10  # A loss, over a vocabulary of 331.
