"""Loads of served files relay to each other."""

import contextlib
import http.client
import os
import re
import socket
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from safetensors.torch import save_file

import headrace
from support import COMMAND, eventually
from tensors import assert_same, noise, zeros_like

SIZE = 12 << 20  # enough for a ring


@pytest.fixture
def weights(tmp_path):
    tensors = {"w": noise(SIZE // 8, dtype=torch.int64)}
    (tmp_path / "model").mkdir()
    save_file(tensors, tmp_path / "model/model.safetensors")
    return tensors


@pytest.fixture
def server(command, weights, tmp_path):
    """Return its address, and a function that says how many bytes it has sent."""
    words = ["serve", tmp_path / "model", "--listen", "127.0.0.1:0", "--metrics", "127.0.0.1:0"]
    environment = os.environ | {"XDG_CACHE_HOME": str(tmp_path / "cache")}
    child, said = command(COMMAND, *words, env=environment, stderr=subprocess.STDOUT), ""
    while not (
        (metrics := re.search(r"http://(\S+)/metrics", said)) and (pull := re.search(r"pull (127\S+:\d+)", said))
    ):
        said += child.hear() + "\n"

    def sent():
        with contextlib.closing(http.client.HTTPConnection(metrics[1])) as connection:
            connection.request("GET", "/metrics")
            page = connection.getresponse().read().decode()
        return sum(map(float, re.findall(r"^headrace_served_bytes_total\S* (\S+)", page, re.MULTILINE)))

    return pull[1], sent


def ports():
    """Return the TCP ports on which this process listens."""
    own = {os.path.realpath(link).rpartition("/")[2] for link in Path("/proc/self/fd").iterdir()}
    rows = [line.split() for table in Path("/proc/self/net").glob("tcp*") for line in table.read_text().splitlines()]
    return {int(row[1].rpartition(":")[2], 16) for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in own}


def ports_of(source, **options):
    before = ports()
    with headrace.Checkpoint(source, **options):
        opened = ports() - before
    assert not opened & ports()
    return opened


def test_loads_relay_to_each_other(server, weights):
    address, sent = server

    def fill(rate):
        headrace.load_into(target := zeros_like(weights), address, rate=rate)
        return target

    loaders = (
        lambda rate: headrace.load(address, rate=rate),
        lambda rate: dict(headrace.iterate(address, rate=rate)),
        fill,
    )
    for seconds in (1, 4, 16):  # on a busy machine, quick loads may not overlap
        before = sent()
        with ThreadPoolExecutor(len(loaders)) as pool:
            for loading in [pool.submit(loader, SIZE / seconds) for loader in loaders]:
                assert_same(loading.result(), weights)
        from_server = sent() - before
        assert from_server >= SIZE
        if from_server < 2 * SIZE:
            return
    pytest.fail(f"the server sent {from_server / SIZE:.1f} copies to 3 loads")


def test_only_loads_that_can_relay_listen(server, weights, engine, tmp_path, monkeypatch):
    address, _ = server
    assert len(ports_of(address)) == 1
    assert not ports_of(address, direct=True)
    assert not ports_of(address, engine=engine)
    assert not ports_of(tmp_path / "model")
    with headrace.publish(weights, engine=engine):
        assert not ports_of(engine.address, min_version=1)
    monkeypatch.setenv("HEADRACE_DIRECT", "true")
    assert not ports_of(address)


def test_a_port_that_is_taken(server, weights, monkeypatch, caplog):
    address, _ = server
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        monkeypatch.setenv("HEADRACE_LISTEN", f"127.0.0.1:{port}")
        assert_same(headrace.load(address), weights)
        eventually(lambda: "relaying to nobody" in caplog.text)
    assert ports_of(address) == {port}
    assert caplog.text.count("relaying to nobody") == 1


def test_wrong_settings(server, monkeypatch):
    address, _ = server
    for rate in (0, -1, float("nan"), float("inf")):
        with pytest.raises(headrace.InvalidError, match="bytes a second"):
            headrace.load(address, rate=rate)
    for name, words in (("LISTEN", "HEADRACE_LISTEN"), ("DIRECT", "HEADRACE_DIRECT"), ("ADVERTISE", "advertise")):
        with monkeypatch.context() as patch:
            patch.setenv(f"HEADRACE_{name}", "a b")
            with pytest.raises(headrace.Error, match=words):
                headrace.load(address)
