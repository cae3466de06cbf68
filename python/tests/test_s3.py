import json
import os
import re
import subprocess

import pytest
import torch
from safetensors.torch import save_file

import headrace
from support import COMMAND


@pytest.fixture
def bucket(command, tmp_path, monkeypatch):
    """Run `headrace s3`, and point the AWS variables at it."""
    for name in [name for name in os.environ if name.startswith("AWS_") and name != "AWS_EC2_METADATA_DISABLED"]:
        monkeypatch.delenv(name)
    for name in "AWS_CONFIG_FILE", "AWS_SHARED_CREDENTIALS_FILE":
        monkeypatch.setenv(name, os.devnull)
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", "test")
    monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "test-secret")
    (tmp_path / "store/models").mkdir(parents=True)
    gateway = command(COMMAND, "s3", tmp_path / "store", "--listen", "127.0.0.1:0", "--log-level", "warn")
    monkeypatch.setenv("AWS_ENDPOINT_URL", re.search(r"http://127\.0\.0\.1:\d+", gateway.hear())[0])
    return "s3://models"


def test_load_what_was_pushed(bucket, tmp_path):
    tensors = {"a": torch.arange(3_000_000, dtype=torch.float32), "b": torch.ones(3, 5, dtype=torch.bfloat16)}
    model = tmp_path / "model"
    model.mkdir()
    for name, tensor in tensors.items():
        save_file({name: tensor}, model / f"{name}.safetensors")
    index = {"weight_map": {name: f"{name}.safetensors" for name in tensors}}
    (model / "model.safetensors.index.json").write_text(json.dumps(index))
    subprocess.run([COMMAND, "push", model, f"{bucket}/llama"], check=True)

    for source, names in {"": "ab", "/": "ab", "/model.safetensors.index.json": "ab", "/b.safetensors": "b"}.items():
        loaded = headrace.load(f"{bucket}/llama{source}")
        assert sorted(loaded) == list(names)
        assert all(torch.equal(loaded[name], tensors[name]) for name in names)
    with pytest.raises(FileNotFoundError, match="no key has this prefix"):
        headrace.load(f"{bucket}/llam")
