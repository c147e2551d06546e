import hashlib
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pandas as pd
import pytest
from conftest import get_shared_path
from numpy.testing import assert_array_equal

from skmpg import datasets

CSV = b"age,sex,bmi,children,smoker,region,charges\n30,male,25.5,1,no,north,1234.5\n"


def test_auto_mpg(auto_mpg):
    X, y = auto_mpg
    assert list(X) == [
        "cylinders",
        "displacement",
        "horsepower",
        "weight",
        "acceleration",
        "model_year",
        "origin",
    ]
    assert X.isna().sum().tolist() == [0, 0, 6, 0, 0, 0, 0]
    assert (len(X), y.name) == (398, "mpg")
    assert datasets.load_auto_mpg().frame.equals(X.assign(mpg=y))


def test_auto_mpg_equals_the_uci_file(auto_mpg):
    uci_frame = pd.read_csv(
        get_shared_path("data", "auto-mpg.data"), sep=r"\s+", header=None, na_values="?"
    )
    X, y = auto_mpg
    assert_array_equal(y, uci_frame[0])
    assert_array_equal(X.iloc[:, :6], uci_frame.iloc[:, 1:7])
    assert_array_equal(X["origin"], uci_frame[7].map({1: "USA", 2: "Europe", 3: "Japan"}))


def test_insurance(insurance):
    X, y = insurance
    assert (X.shape, y.name) == ((1338, 6), "charges")


@pytest.fixture
def server(monkeypatch):
    """A mock download server on the loopback interface. Set ``body`` to change its response."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            http_server.request_count += 1
            self.send_response(200)
            self.send_header("Content-Length", str(len(CSV)))
            self.end_headers()
            is_truncated = http_server.request_count <= http_server.failure_count
            self.wfile.write(CSV[:-9] if is_truncated else http_server.body)

    with HTTPServer(("127.0.0.1", 0), Handler) as http_server:
        http_server.body = CSV
        http_server.request_count = 0
        http_server.failure_count = 0
        monkeypatch.setattr("pooch.core.time.sleep", lambda seconds: None)
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(
            datasets, "_INSURANCE_URL", f"http://127.0.0.1:{http_server.server_port}/i.csv"
        )
        monkeypatch.setattr(datasets, "_INSURANCE_SHA256", hashlib.sha256(CSV).hexdigest())
        threading.Thread(target=http_server.serve_forever, args=[0.01]).start()
        yield http_server
        http_server.shutdown()


def test_downloads_once_then_writes_nothing(server, tmp_path, monkeypatch):
    data_home = tmp_path / "new"
    monkeypatch.setenv("SKMPG_DATA", str(data_home))
    assert datasets.fetch_insurance().target.tolist() == [1234.5]
    initial_mtime = data_home.stat().st_mtime_ns
    assert datasets.fetch_insurance(data_home=data_home).data.shape == (1, 6)
    assert (server.request_count, data_home.stat().st_mtime_ns) == (1, initial_mtime)


def test_truncated_download_is_retried(server, tmp_path):
    server.failure_count = 2
    assert datasets.fetch_insurance(data_home=tmp_path).target.tolist() == [1234.5]
    assert server.request_count == 3


@pytest.mark.parametrize("body", [CSV[:-9], CSV.replace(b"30", b"31"), None])
def test_a_failed_download_caches_nothing(server, tmp_path, body):
    server.body = body
    if body is None:
        server.shutdown()
        server.server_close()
    with pytest.raises(OSError, match="manually and save it as .*insurance.csv"):
        datasets.fetch_insurance(data_home=tmp_path)
    assert not list(tmp_path.iterdir())


def test_checksum_mismatch_raises_and_preserves_file(server, tmp_path):
    (tmp_path / "insurance.csv").write_text("user data")
    with pytest.raises(OSError, match="not the expected file"):
        datasets.fetch_insurance(data_home=tmp_path)
    assert (tmp_path / "insurance.csv").read_text() == "user data"
