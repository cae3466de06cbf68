"""A trainer publishes its model, and a server in another process follows it.

    python examples/update_weights.py [--device cuda]

Between machines, leave out `listen`, and give the server the address and the same key.
"""

import argparse
import multiprocessing
from multiprocessing.connection import Connection

import torch

import headrace

STEPS = 3


def make_model(device: str) -> torch.nn.Module:
    return torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256)).to(device)


def loss_of(model: torch.nn.Module, device: str) -> torch.Tensor:
    batch = torch.eye(256, device=device)
    return torch.nn.functional.mse_loss(model(batch), batch)


def serve(address: str, device: str, trainer: Connection) -> None:
    model, version = make_model(device), 0
    while version <= STEPS:
        loaded = headrace.load_into(model, address, min_version=version + 1, wait=120)
        version, loss = loaded.version, loss_of(model, device).item()
        print(f"server: version {version} came over {loaded.transport}, and its loss is {loss:.6f}", flush=True)
        trainer.send(loss)


def train(device: str) -> None:
    model = make_model(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1)
    # Neither CUDA nor Headrace survives a fork.
    context = multiprocessing.get_context("spawn")
    reports, far_end = context.Pipe(duplex=False)
    with headrace.publish(model, listen="127.0.0.1:0") as publication:
        server = context.Process(target=serve, args=(publication.address, device, far_end), daemon=True)
        server.start()
        far_end.close()
        for step in range(STEPS + 1):
            optimizer.zero_grad()
            loss = loss_of(model, device)
            loss.backward()  # readers go on while the weights are only read
            # A real trainer need not wait for its server; this one shows that both have the same weights.
            torch.testing.assert_close(reports.recv(), loss.item(), rtol=1e-4, atol=0)
            if step < STEPS:
                with publication.update():
                    optimizer.step()
        server.join()


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("--device", default="cpu")
    train(parser.parse_args().device)
