"""A real model from the Hub, against what the Hub's own client makes of it."""

import filecmp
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
from support import COMMAND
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


@torch.no_grad()
def test_transformers_loads_what_a_server_relayed(reference, cache, command, tmp_path, monkeypatch):
    server = command(COMMAND, "serve", SOURCE, *FILTER, "--listen=127.0.0.1:0", "--cache-dir", tmp_path / "served")
    pull(re.search(r"127\.0\.0\.1:\d+", server.hear())[0], "--hub-cache", "--expect", reference.name)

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
