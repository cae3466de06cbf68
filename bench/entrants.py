"""The peers, the limits, and the processes at the far end."""

import os
import socket
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from multiprocessing.connection import Connection

import safetensors.torch
import torch

import headrace
import weights

Loader = Callable[[list[str], str], dict[str, torch.Tensor]]


def seconds(device: str, work: Callable[[], object]) -> float:
    """Time work until the device has finished it."""
    wait = torch.cuda.synchronize if device != "cpu" else torch.cpu.synchronize
    wait()
    began = time.perf_counter()
    work()
    wait()
    return time.perf_counter() - began


def load_headrace(files: list[str], device: str) -> dict[str, torch.Tensor]:
    return headrace.load(os.path.dirname(files[0]), device)


def load_from(address: str, _files: list[str], device: str) -> dict[str, torch.Tensor]:
    with headrace.Engine(transport="tcp") as engine:
        return headrace.load(address, device, engine=engine)


def load_safetensors(files: list[str], device: str) -> dict[str, torch.Tensor]:
    return {name: tensor for file in files for name, tensor in safetensors.torch.load_file(file, device).items()}


def load_safetensors_copied(files: list[str], device: str) -> dict[str, torch.Tensor]:
    """On the CPU its tensors map the file. These are the process's own, as Headrace's are."""
    return {name: tensor.clone() for name, tensor in load_safetensors(files, device).items()}


_buffers: list[object] = []  # fastsafetensors' tensors are views of these


def load_fastsafetensors(block: int, files: list[str], device: str) -> dict[str, torch.Tensor]:
    from fastsafetensors import SafeTensorsFileLoader

    loader = SafeTensorsFileLoader(None, device, nogds=True, bbuf_size_kb=block >> 10, max_threads=16)
    loader.add_filenames({0: files})
    buffer = loader.copy_files_to_device(max_copy_block_size=256 << 20)
    _buffers.extend((loader, buffer))
    return {name: buffer.get_tensor(name) for name in loader.get_keys()}


def load_instanttensor(buffered: bool, files: list[str], device: str) -> dict[str, torch.Tensor]:
    from instanttensor import BackendPolicy, safe_open

    with safe_open(
        files, framework="pt", device=device, backend=BackendPolicy.BUFFERED if buffered else None
    ) as opened:
        return dict(opened.tensors())


def load_rate(load: Loader, files: list[str], shapes: weights.Shapes, device: str, touch: bool = False) -> float:
    """Time one load, with CUDA already started."""
    loaded: dict[str, torch.Tensor] = {}

    def work() -> None:
        loaded.update(load(files, device))
        for tensor in loaded.values() if touch else ():
            tensor.view(torch.int64).sum()

    torch.zeros(1, device=device)
    if touch:  # a virtual machine gives idle memory back to its host, and whoever comes first would pay to regain it
        work()
        loaded.clear()
    taken = seconds(device, work)
    weights.check(loaded, shapes, device)
    return weights.total(shapes) / taken


def copy_rate(size: int, device: str, *, from_pinned: bool) -> float:
    source = weights.words(1, size, device)
    if from_pinned and device != "cpu":
        source = source.cpu().pin_memory()
    target = torch.zeros_like(source, device=device)
    return source.nbytes / min(seconds(device, lambda: target.copy_(source, non_blocking=True)) for _ in range(5))


def tcp_rate(files: list[str], streams: int) -> float:
    """sendfile over loopback, into buffers that fit the cache."""

    def send(connection: socket.socket, number: int) -> None:
        with connection:
            for path in files:
                share = os.path.getsize(path) // streams
                with open(path, "rb") as file:
                    connection.sendfile(file, number * share, share)

    def receive(number: int) -> int:
        with joining:
            near, (far, _) = socket.create_connection(listener.getsockname()), listener.accept()
        threading.Thread(target=send, args=(far, number)).start()
        buffer = bytearray(1 << 20)
        with near:
            return sum(iter(lambda: near.recv_into(buffer, 0, socket.MSG_WAITALL), 0))

    joining = threading.Lock()
    with socket.create_server(("127.0.0.1", 0)) as listener, ThreadPoolExecutor(streams) as pool:
        began = time.perf_counter()
        return sum(pool.map(receive, range(streams))) / (time.perf_counter() - began)


def publisher(racer: Connection, shapes: weights.Shapes, device: str) -> None:
    """Announce a version whenever asked."""
    with headrace.publish(dict(weights.tensors(shapes, device)), listen="127.0.0.1:0") as publication:
        racer.send(publication.address)
        while racer.recv():
            with publication.update():
                pass
            racer.send(publication.version)


def owner(racer: Connection, size: int, device: str) -> None:
    """Export the engine's own memory, as `headrace bench` does."""
    with headrace.Engine("127.0.0.1:0") as engine:
        region = engine.alloc(size, device)
        region.write_at(0, weights.words(1, size, "cpu"))
        racer.send((engine.address, region.export().token))
        racer.recv()
