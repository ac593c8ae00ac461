"""Downloading from a loopback server that drops connections and serves invalid content."""

import hashlib
import random
import threading
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from dermprep.pipeline import DermprepError
from dermprep.pipeline.datasets import download
from dermprep.pipeline.datasets.download import ISIC_URL, download_dataset
from dermprep.pipeline.datasets.registry import LAYOUTS, DownloadSpec
from tests.helpers import write_file

CONTENT = random.Random(0).randbytes(200_000)
PARTIAL_PATH = "data/isic2017/.a.zip.part"


class RangeRequestHandler(BaseHTTPRequestHandler):
    """Serves `server.content`. Each of `server.byte_limits` truncates one response."""

    def do_GET(self):
        server, byte_range = self.server, self.headers.get("Range")
        server.requested_ranges.append(byte_range)
        start = int(byte_range[6:-1]) if byte_range and server.supports_ranges else 0
        if start >= len(server.content):
            return self.send_error(416)
        self.send_response(server.status or (206 if start else 200))
        if start:
            self.send_header("Content-Range", f"bytes {start}-{len(server.content) - 1}/{len(server.content)}")
        self.send_header("Content-Length", len(server.content) - start)
        self.end_headers()
        self.wfile.write(server.content[start:][: server.byte_limits.pop(0) if server.byte_limits else None])

    def log_message(self, *arguments):
        pass


@pytest.fixture
def http_server(monkeypatch):
    spec = DownloadSpec(2017, 1, "CC0", {"a.zip": hashlib.md5(CONTENT).hexdigest()})
    monkeypatch.setitem(LAYOUTS, "isic2017", replace(LAYOUTS["isic2017"], download=spec))
    monkeypatch.setattr(download, "MAX_FAILED_ATTEMPTS", 2)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), RangeRequestHandler) as server:
        vars(server).update(content=CONTENT, supports_ranges=True, byte_limits=[], requested_ranges=[], status=0)
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def download_content(server):
    return (download_dataset("isic2017", url=f"http://127.0.0.1:{server.server_port}") / "a.zip").read_bytes()


@pytest.mark.parametrize("supports_ranges", [True, False])
def test_dropped_connection_is_retried(http_server, supports_ranges):
    http_server.byte_limits, http_server.supports_ranges = [50_000, 70_000], supports_ranges
    assert download_content(http_server) == CONTENT
    assert len(http_server.requested_ranges) == 3
    assert http_server.requested_ranges[1].startswith("bytes=")


def test_complete_file_is_not_requested_again(http_server):
    download_content(http_server)
    download_content(http_server)
    assert len(http_server.requested_ranges) == 1


def test_later_call_resumes_failed_download(http_server):
    http_server.byte_limits = [100_000, 0, 0]
    with pytest.raises(DermprepError, match="The same command resumes"):
        download_content(http_server)
    assert not Path("data/isic2017/a.zip").exists()
    assert download_content(http_server) == CONTENT
    assert int(http_server.requested_ranges[-1][6:-1]) > 80_000


@pytest.mark.parametrize(("md5", "message"), [("0" * 32, "has the checksum"), ("", "not a complete zip")])
def test_invalid_content_is_deleted(http_server, md5, message):
    LAYOUTS["isic2017"].download.files["a.zip"] = md5
    with pytest.raises(DermprepError, match=message):
        download_content(http_server)
    assert [path for path in Path("data/isic2017").iterdir() if "zip" in path.name] == []


def test_corrupt_partial_file_is_downloaded_again(http_server):
    write_file(PARTIAL_PATH, b"something else")
    assert download_content(http_server) == CONTENT


def test_complete_partial_file_is_kept(http_server):
    write_file(PARTIAL_PATH, CONTENT)
    assert download_content(http_server) == CONTENT
    assert http_server.requested_ranges == ["bytes=200000-"]


def test_http_error_names_the_url(http_server):
    http_server.status = 404
    with pytest.raises(DermprepError, match=r"2017/a\.zip: 404"):
        download_content(http_server)


def test_html_response_is_refused_and_keeps_partial_file(http_server):
    http_server.content, http_server.supports_ranges = b"\n<!DOCTYPE html><title>Moved</title>", False
    partial_path = write_file(PARTIAL_PATH, CONTENT[:1000])
    with pytest.raises(DermprepError, match="responds with an HTML page"):
        download_content(http_server)
    assert partial_path.read_bytes() == CONTENT[:1000]


def test_default_url_is_the_isic_archive_bucket():
    assert ISIC_URL == "https://isic-archive.s3.amazonaws.com/challenges"


def test_licensed_dataset_error_names_its_owner():
    with pytest.raises(DermprepError, match="Edinburgh"):
        download_dataset("dermofit")
