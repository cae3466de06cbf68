import array
import gc
import logging
import mmap
import os
import socket
import threading
import weakref

import numpy as np
import pytest

import headrace
from support import eventually

DATA = np.random.default_rng(1).bytes(1 << 20)


@pytest.mark.parametrize("transport", ["shm", "tcp"])
def test_read_and_write_another_process(python, engine, transport):
    child = python("""
        import numpy as np
        engine = headrace.Engine("127.0.0.1:0")
        data = np.arange(1 << 18, dtype=np.int32)
        export = engine.register(data).export("rw")
        print(engine.address, export.token)
        message, sender = export.notification()
        print(message.decode(), sender, data[:4].tolist() == [4, 5, 6, 7])
        input()
    """)
    address, token = child.hear().split()
    data = np.zeros(1 << 18, np.int32)
    with engine.connect(address) as peer, peer.attach(token) as remote, engine.register(data) as local:
        assert (remote.size, remote.rights, remote.location) == (data.nbytes, "rw", "host")
        assert remote.read(local, via=transport)[:3] == (data.nbytes, transport, False)
        assert np.array_equal(data, np.arange(1 << 18))
        remote.write(local, [(16, 0, 16)], notify=b"done", via=transport)
    assert child.hear() == f"done {engine.id} True"


class OnlyDLPack:
    def __init__(self, data):
        self.__dlpack__ = data.__dlpack__


class OldDLPack:
    def __init__(self, data):
        self.__dlpack__ = lambda: data.__dlpack__()


@pytest.mark.parametrize(
    ("make", "wrap"),
    [
        (lambda: bytearray(64), None),
        (lambda: array.array("d", [0] * 8), None),
        (lambda: mmap.mmap(-1, 64), None),
        (lambda: memoryview(bytearray(100))[7:71], None),
        (lambda: np.zeros((2, 4), "datetime64[s]"), None),
        (lambda: np.zeros((3, 1, 16), np.int16)[1:], OnlyDLPack),
        (lambda: np.zeros(8), OldDLPack),
    ],
)
def test_kinds_of_memory(engine, owner, attach, make, wrap):
    data = make()
    with engine.register(wrap(data) if wrap else data) as local:
        attach(owner.register(DATA), "r").read(local)
    assert (data.tobytes() if isinstance(data, np.ndarray) else bytes(data)) == DATA[:64]


@pytest.mark.parametrize(
    "data",
    [np.zeros((4, 4))[:, :2], np.zeros((4, 4)).T, OnlyDLPack(np.zeros((4, 4)).T), np.array([None])],
)
def test_memory_that_is_not_plain_bytes_is_refused(engine, data):
    with pytest.raises(headrace.InvalidError):
        engine.register(data)


@pytest.mark.parametrize("data", [DATA, OnlyDLPack(np.frombuffer(DATA, np.uint8))], ids=["bytes", "dlpack"])
def test_read_only_memory_is_never_written(engine, owner, attach, data):
    local, remote = engine.register(data), attach(owner.alloc(len(DATA)))
    for write in (
        lambda: remote.read(local),
        lambda: local.export("w"),
        lambda: local.write_at(0, b"x"),
        lambda: engine.copy(local, engine.alloc(len(DATA))),
        lambda: engine.alloc(1).export("w").update(local),
    ):
        with pytest.raises(headrace.RightsError):
            write()
    assert local.view().readonly
    assert remote.write(local).bytes == len(DATA)


def test_spans(engine, owner, attach):
    remote, local = attach(owner.register(DATA), "r"), engine.alloc(4096 * 16)
    order = np.random.default_rng(2).permutation(4096)
    spans = np.stack([np.arange(4096) * 16, order * 256, np.full(4096, 16)], axis=1)
    for given in (spans, np.asfortranarray(spans), spans.tolist(), iter(spans)):
        local.write_at(0, bytes(local.size))
        remote.read(local, given)
        assert local.view() == np.frombuffer(DATA, np.uint8).reshape(4096, 256)[order, :16].tobytes()
    assert remote.read(local, []).bytes == remote.read(local, spans[:0]).bytes == 0
    for wrong in (spans.astype(np.int32), spans.astype(">i8"), spans.astype(float), spans.T, [(0, 0)]):
        with pytest.raises(headrace.InvalidError, match="span"):
            remote.read(local, wrong)
    for outside in ((0, len(DATA), 1), (-1, 0, 1), (0, 1 << 64, 1)):
        with pytest.raises(headrace.RangeError):
            remote.read(local, [outside])


def test_registered_memory_is_neither_collected_nor_resized(engine, owner, attach):
    data = np.frombuffer(DATA, np.uint8).copy()
    alive, remote = weakref.ref(data), attach(owner.register(data))
    del data
    gc.collect()
    buffer = bytearray(len(DATA))
    with engine.register(buffer) as local:
        with pytest.raises(BufferError):
            buffer.clear()
        remote.read(local)
    assert buffer == DATA
    buffer.clear()
    assert alive() is not None
    owner.close()
    assert alive() is None


def test_a_view_outlives_its_region_and_engine():
    def mappings():
        with open("/proc/self/maps") as maps:
            return [line for line in maps if line.startswith(f"{address:x}-") and "headrace" in line]

    with headrace.Engine() as engine:
        region = engine.alloc(len(DATA))
        region.write_at(0, DATA)
        data, address = np.frombuffer(region.view(), np.uint8), region.address
    assert data.tobytes() == DATA
    with pytest.raises(headrace.ClosedError):
        region.view()
    assert mappings()
    del data
    assert not mappings()


def test_an_engine_lives_as_long_as_anything_of_it(engine):
    other = headrace.Engine("127.0.0.1:0")
    peer, export = engine.connect(other.address), other.register(DATA).export()
    del other
    gc.collect()
    assert peer.attach(export.token).size == len(DATA)
    del export
    eventually(lambda: peer.error)


def test_files(engine, owner, attach, tmp_path):
    (tmp_path / "in").write_bytes(DATA)
    remote = attach(owner.register_file(tmp_path / "in"), "r")
    with open(tmp_path / "out", "w+b") as file:
        file.truncate(len(DATA))
        local = engine.register_file(file)
    remote.read(local)
    assert (remote.location, (tmp_path / "out").read_bytes()) == ("file", DATA)
    host = engine.alloc(8)
    engine.copy(host, local, [(2, 100, 6)])
    assert host.read_at(0, 8) == bytes(2) + DATA[100:106]
    with pytest.raises(headrace.RangeError):
        host.read_at(1, 8)
    os.truncate(tmp_path / "in", 0)
    with pytest.raises(headrace.StorageError):
        remote.read(local)


def test_export_update_and_close(engine, owner):
    first, local = owner.register(b"first"), engine.alloc(4)
    export = first.export(offset=1)
    remote = engine.connect(owner.address).attach(export.token)
    remote.read(local)
    assert local.view() == b"irst"
    export.update(owner.register(b"second"), length=4)
    first.close()
    remote.read(local)
    assert local.view() == b"seco"
    with pytest.raises(headrace.RightsError):
        remote.write(local)
    with pytest.raises(TimeoutError):
        export.notification(timeout=0.01)
    export.close()
    with pytest.raises(headrace.ExportClosedError, match="read from 127"):
        remote.read(local)


def test_transfers_in_the_background(engine, owner, attach):
    target = owner.alloc(len(DATA))
    export, source, back = target.export("rw"), engine.register(DATA), engine.alloc(len(DATA))
    remote = engine.connect(owner.address).attach(export.token)
    remote.start_write(source, notify=b"")  # dropped at once
    assert export.notification().message == b""
    reads = [remote.start_read(back, [(at, at, 1 << 16)]) for at in range(0, len(DATA), 1 << 16)]
    assert sum(read.wait().bytes for read in reads) == len(DATA)
    assert all(read.done() for read in reads)
    assert back.view() == DATA
    failed = remote.start_read(back, [(0, len(DATA), 1)])
    eventually(failed.done)
    with pytest.raises(headrace.RangeError):
        failed.wait()


def test_streams(engine, owner):
    listener = owner.listen_stream("tokens")
    with pytest.raises(headrace.TimedOutError):
        listener.accept(timeout=0)
    dialled = engine.connect(owner.address)
    assert owner.accept().id == engine.id
    with pytest.raises(headrace.NotFoundError):
        dialled.open_stream("other")
    with dialled.open_stream("tokens") as near, listener.accept() as far:
        listener.close()
        with pytest.raises(headrace.TimedOutError):
            far.recv(1, timeout=0.01)
        sender = threading.Thread(target=lambda: (near.sendall(DATA), near.close_write()))
        sender.start()
        assert b"".join(iter(lambda: far.recv(1 << 16), b"")) == DATA
        sender.join()
        assert far.peer_id == engine.id


def test_paths_and_stats(engine, owner, attach):
    paths = {path.transport: path.error for path in engine.connect(owner.address).paths()}
    assert paths["shm"] is paths["tcp"] is None
    attach(owner.alloc(1000)).read(engine.alloc(1000), via="tcp")
    stats = engine.stats()
    assert stats["peers"] == 2
    assert any(row["bytes"] >= 1000 for row in stats["traffic"] if (row["transport"], row["op"]) == ("tcp", "read"))


def test_settings_come_from_the_environment(owner, monkeypatch):
    token = owner.alloc(8).export().token

    def read(**settings):
        with headrace.Engine(**settings) as engine:
            return engine.connect(owner.address).attach(token).read(engine.alloc(8))

    monkeypatch.setenv("HEADRACE_TRANSPORT", "tcp")
    assert read()[1:3] == ("tcp", False)
    assert read(transport="shm").transport == "shm"
    monkeypatch.setenv("HEADRACE_ENCRYPT", "always")
    assert read()[1:3] == ("tcp", True)
    for name in ("HEADRACE_TIMEOUT", "HEADRACE_RDMA_GID_INDEX"):
        with monkeypatch.context() as patch:
            patch.setenv(name, "soon")
            with pytest.raises(ValueError, match=name):
                read()
    with pytest.raises(ValueError, match="rdma-colour"):
        read(rdma_colour=1)
    monkeypatch.setenv("HEADRACE_KEY", "another key, of thirty-two characters or more")
    with pytest.raises(headrace.KeyMismatchError):
        read()


def test_a_fallback_is_logged_and_a_required_path_fails(engine, caplog):
    caplog.set_level(logging.INFO, "headrace")
    with headrace.Engine("127.0.0.1:0", encrypt="always") as strict:
        remote, local = engine.connect(strict.address).attach(strict.alloc(8).export().token), engine.alloc(8)
        assert remote.read(local).transport == "tcp"
        eventually(lambda: any("shm" in r.message and r.levelno == logging.INFO for r in caplog.records))
        with pytest.raises(headrace.PathError, match="shm is unavailable"):
            remote.read(local, via="shm")


def test_nobody_listens(engine):
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        with pytest.raises(ConnectionError, match="refused"):
            engine.connect(f"127.0.0.1:{bound.getsockname()[1]}")
