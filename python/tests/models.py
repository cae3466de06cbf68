"""The real models of the tests. Run as a program, it downloads them."""

import contextlib
from pathlib import Path

from huggingface_hub import hf_hub_download
from huggingface_hub.errors import LocalEntryNotFoundError

GPT2, FLAN_T5 = "openai-community/gpt2", "google/flan-t5-small"


def fetch(model, name):
    with contextlib.suppress(LocalEntryNotFoundError):
        return hf_hub_download(model, name, local_files_only=True)
    return hf_hub_download(model, name)


def snapshot(model):
    fetch(model, "config.json")
    return Path(fetch(model, "model.safetensors")).parent


if __name__ == "__main__":
    snapshot(GPT2)
    snapshot(FLAN_T5)
