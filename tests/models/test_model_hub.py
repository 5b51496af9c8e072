"""Loading by name, from a stand-in for the hub on the loopback interface."""

import hashlib
import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlparse

import pytest

from checkpoints import tiny_model

COMMIT = "a" * 40
LOAD = """
import logging, sys, torch
from inflight.errors import CheckpointError
from inflight.models import load_model
from inflight.options import EngineOptions
logging.basicConfig(level=logging.INFO, stream=sys.stdout)
for name in sys.argv[1:]:
    try:
        print(name, "has", load_model(EngineOptions(engine_dir=name), torch.device("cpu")).config.num_layers, "layers")
    except CheckpointError as error:
        print(error)
assert "transformers" not in sys.modules
"""


@pytest.fixture
def hub(tmp_path):
    """Serves each folder under tmp_path/org as a model, and lists the files that were downloaded."""
    downloaded = []

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            parts = urlparse(self.path).path.strip("/").split("/")
            is_api = parts[0] == "api"
            folder = tmp_path.joinpath(*(parts[2:4] if is_api else parts[:2]))
            if folder.parent.name != "org" or not folder.is_dir():
                return self.answer(404, b"{}", {"X-Error-Code": "RepoNotFound"})
            files = {path.name: path.read_bytes() for path in folder.iterdir()}
            if not is_api:
                if self.command == "GET":
                    downloaded.append(f"{folder.name}/{parts[-1]}")
                data = files[parts[-1]]
                return self.answer(200, data, {"X-Repo-Commit": COMMIT, "ETag": hashlib.sha1(data).hexdigest()})
            tree = [
                {"type": "file", "path": name, "size": len(data), "oid": hashlib.sha1(data).hexdigest()}
                for name, data in files.items()
            ]
            info = {"id": f"org/{folder.name}", "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]}
            self.answer(200, json.dumps(tree if "tree" in parts else info).encode(), {})

        do_HEAD = do_GET

        def answer(self, status, body, headers):
            self.send_response(status)
            for name, value in (headers | {"Content-Length": len(body)}).items():
                self.send_header(name, value)
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

        def log_message(self, *args):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", downloaded
        server.shutdown()


def test_only_the_needed_files_are_fetched_and_the_cache_serves_offline(tmp_path, hub):
    endpoint, downloaded = hub
    good, pickled = tmp_path / "org/good", tmp_path / "org/pickled"
    tiny_model("llama").save_pretrained(good, max_shard_size="800KB")
    needed = [f"good/{path.name}" for path in good.iterdir()]
    pickled.mkdir()
    (pickled / "config.json").write_bytes((good / "config.json").read_bytes())
    for path in (good / "consolidated.safetensors", good / "modeling.py", pickled / "pytorch_model.bin"):
        path.write_text("unwanted")

    def run(*names, **more):
        environment = {key: value for key, value in os.environ.items() if not key.startswith("HF_")}
        environment |= {"HF_ENDPOINT": endpoint, "HF_HOME": str(tmp_path / "home"), **more}
        result = subprocess.run([sys.executable, "-c", LOAD, *names], env=environment, capture_output=True, text=True)
        assert result.returncode == 0, result.stderr
        return result.stdout

    log = run("org/good", "org/pickled", "org/absent")
    assert sorted(downloaded) == sorted([*needed, "pickled/config.json"])
    assert "org/good has 2 layers" in log
    assert "safetensors: 100%" in log
    assert "org/pickled holds only pickled" in log
    assert "org/absent is neither a folder nor" in log

    log = run("org/good", "org/absent", HF_HUB_OFFLINE="1")
    assert "org/good has 2 layers" in log
    assert "org/absent is neither a folder nor" in log
