"""A real model from the Hub, against what the Hub's own client makes of it."""

import contextlib
import filecmp
import http.client
import json
import os
import re
import subprocess
from pathlib import Path

import huggingface_hub
import pytest
import torch
import transformers
from safetensors.torch import load_file

import headrace
from support import COMMAND, eventually
from tensors import assert_same

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
SOURCE = f"hf://{MODEL}"
PATTERNS = ["model.safetensors", "*.json", "*.txt"]
FILTER = [f"--include={pattern}" for pattern in PATTERNS]


@pytest.fixture(scope="module")
def reference():
    return Path(huggingface_hub.snapshot_download(MODEL, allow_patterns=PATTERNS))


@pytest.fixture(autouse=True)
def cache(reference, tmp_path, monkeypatch):
    """Give Headrace an empty cache, so that it has to download."""
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "hub"))
    return tmp_path / "hub"


def pull(*words):
    return json.loads(subprocess.run([COMMAND, "pull", "--json", *words], stdout=subprocess.PIPE, check=True).stdout)


def names(root):
    found = (path.relative_to(root) for path in root.rglob("*") if path.is_file())
    return sorted(name for name in found if name.parts[0] != ".headrace")


def assert_same_files(got, want):
    assert names(got) == names(want)
    assert all(filecmp.cmp(got / name, want / name, shallow=False) for name in names(want))


def test_a_pull_equals_a_download(reference, tmp_path, monkeypatch):
    result = pull(SOURCE, tmp_path / "pulled", *FILTER)
    assert_same_files(tmp_path / "pulled", reference)
    assert (result["commit"], result["fetched_bytes"]) == (reference.name, result["bytes"])
    assert result["version"] == pull(reference, tmp_path / "copied")["version"]

    monkeypatch.setenv("HF_HUB_CACHE", str(reference.parents[2]))
    for offline in "01":
        monkeypatch.setenv("HF_HUB_OFFLINE", offline)
        again = pull(SOURCE, tmp_path / offline, *FILTER)
        assert (again["version"], again["fetched_bytes"]) == (result["version"], 0)


def address_after(word, child):
    while not (found := re.search(rf"{word}(127\.0\.0\.1:\d+)", child.hear())):
        pass
    return found[1]


def metrics(address):
    with contextlib.closing(http.client.HTTPConnection(address)) as connection:
        connection.request("GET", "/metrics")
        return set(connection.getresponse().read().decode().splitlines())


@torch.no_grad()
def test_transformers_loads_what_another_puller_relayed(reference, cache, command, tmp_path, monkeypatch):
    local = "--listen=127.0.0.1:0"
    options = [*FILTER, local, "--metrics=127.0.0.1:0", "--cache-dir", tmp_path / "served"]
    server = command(COMMAND, "serve", SOURCE, *options, stderr=subprocess.STDOUT)
    watched, source = address_after("http://", server), address_after("pull ", server)
    command(COMMAND, "pull", source, tmp_path / "first", "--hub-cache", "--stay", local).hear()
    # It joins the ring a second time, as a relay.
    eventually(lambda: {'headrace_pulls_total{result="finished"} 2', "headrace_ring_members 1"} <= metrics(watched))

    result = pull(source, "--hub-cache", "--expect", reference.name, local)
    assert sum(other["bytes"] for other in result["sources"] if other["address"] != source) > 0

    snapshot = cache / reference.relative_to(reference.parents[2])
    assert_same_files(snapshot, reference)
    assert all(os.readlink(snapshot / name) == os.readlink(reference / name) for name in names(reference))
    scanned = huggingface_hub.scan_cache_dir(cache)
    assert (scanned.warnings, [set(repo.refs) for repo in scanned.repos]) == ([], [{"main"}])

    # The client read its variables when it was imported.
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    assert huggingface_hub.is_offline_mode()
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL, cache_dir=cache)("a weir", return_tensors="pt")
    got = transformers.AutoModel.from_pretrained(MODEL, cache_dir=cache)(**tokens)
    want = transformers.AutoModel.from_pretrained(reference)(**tokens)
    torch.testing.assert_close(got.last_hidden_state, want.last_hidden_state)


def test_load_downloads_only_the_checkpoint(reference, cache):
    assert_same(headrace.load(SOURCE), load_file(reference / "model.safetensors"))
    assert [path.name for path in cache.glob("*/snapshots/*/*")] == ["model.safetensors"]
