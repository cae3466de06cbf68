"""A prefill process writes a request's KV-cache blocks into the free blocks of a decode process.

    python examples/kv_cache.py [--device cuda]

Each layer is one batch of scattered spans, sent while the next is computed.
"""

import argparse
import json
import multiprocessing

import torch

import headrace

LAYERS, BLOCKS, REQUEST_BLOCKS = 4, 128, 24
BLOCK_SHAPE = (2, 16, 8, 128)  # keys and values, tokens, heads, features


def make_cache(device: str) -> torch.Tensor:
    return torch.zeros(LAYERS, BLOCKS, *BLOCK_SHAPE, dtype=torch.bfloat16, device=device)


def attend(layer: int, device: str) -> torch.Tensor:
    """Stands for the model."""
    values = torch.randn(REQUEST_BLOCKS, *BLOCK_SHAPE, generator=torch.Generator().manual_seed(layer))
    return values.to(device, torch.bfloat16)


def prefill(address: str, device: str) -> None:
    cache, ours = make_cache(device), torch.randperm(BLOCKS)[:REQUEST_BLOCKS]
    block_size = cache[0, 0].nbytes
    with headrace.Engine() as engine:
        local, peer = engine.register(cache), engine.connect(address)
        with peer.open_stream("requests") as stream:
            request = json.loads(b"".join(iter(lambda: stream.recv(4096), b"")))
        remote, theirs = peer.attach(request["token"]), torch.tensor(request["blocks"])
        transfers = []
        for layer in range(LAYERS):
            cache[layer, ours] = attend(layer, device)  # on a GPU, the transfer waits for this
            first = layer * BLOCKS
            spans = torch.stack([first + ours, first + theirs, torch.ones_like(ours)], dim=1) * block_size
            transfers.append(remote.start_write(local, spans, notify=str(layer).encode()))
        results = [transfer.wait() for transfer in transfers]
        print(f"prefill: {sum(result.bytes for result in results)} bytes over {results[0].transport}", flush=True)


def decode(device: str) -> None:
    cache, free = make_cache(device), torch.randperm(BLOCKS)[:REQUEST_BLOCKS]
    with headrace.Engine("127.0.0.1:0") as engine:
        export, requests = engine.register(cache).export("w"), engine.listen_stream("requests")
        worker = multiprocessing.get_context("spawn").Process(target=prefill, args=(engine.address, device))
        worker.start()
        with requests.accept(timeout=120) as stream:
            stream.sendall(json.dumps({"token": export.token, "blocks": free.tolist()}).encode())
        for _ in range(LAYERS):
            layer = int(export.notification(timeout=120).message)
            assert torch.equal(cache[layer, free], attend(layer, device))
        worker.join()
    print(f"decode: {int(cache.flatten(2).any(2).sum())} blocks have arrived")


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    decode(parser.parse_args().device)
