"""A trainer of four FSDP2 ranks updates a server of two tensor-parallel ranks, with no gather.

    torchrun --standalone --nproc-per-node 4 examples/sharded_update.py

To be one command, the first two ranks also play the server. A real one is another job, which needs only the
address and the same key. Between machines, leave out `listen`.
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import headrace

STEPS = 2
VOCABULARY, WIDTH = 101, 32  # the vocabulary does not divide evenly
TOKENS = torch.arange(16)


class Model(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embed, self.norm = nn.Embedding(VOCABULARY, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)
        self.head = nn.Linear(WIDTH, VOCABULARY)

    def forward(self, tokens: torch.Tensor) -> torch.Tensor:
        state = self.embed(tokens)
        logits: torch.Tensor = self.head(state + self.down(self.up(self.norm(state)).relu()))
        return logits


def main() -> None:
    rank = dist.get_rank()
    everyone, pair = DeviceMesh("cpu", list(range(dist.get_world_size()))), DeviceMesh("cpu", [0, 1])
    trainer = Model()
    fully_shard(trainer, mesh=everyone)
    optimizer = torch.optim.SGD(trainer.parameters(), lr=0.5)
    server = (
        parallelize_module(Model(), pair, {"up": ColwiseParallel(), "down": RowwiseParallel()}) if rank < 2 else None
    )

    with headrace.publish(trainer, listen="127.0.0.1:0") as publication:
        for _ in range(STEPS):
            nn.functional.cross_entropy(trainer(TOKENS), TOKENS + 1).backward()
            with publication.update():  # the version appears once every rank has left this block
                optimizer.step()
            optimizer.zero_grad()
            with torch.no_grad():
                logits = trainer(TOKENS)
                if server is not None:
                    loaded = headrace.load_into(server, publication.address, version=publication.version)
                    torch.testing.assert_close(server(TOKENS), logits)
                    print(f"server {rank}: version {loaded.version}, {loaded.bytes} bytes, the trainer's logits")
        dist.barrier()  # a rank that closes ends the publication


if __name__ == "__main__":
    dist.init_process_group("gloo")
    main()
    dist.destroy_process_group()
