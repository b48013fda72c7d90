"""Trains a stack of linear layers: as it is, compiled, or under torchrun with DDP."""

import argparse
import os
import sys

import torch

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--batch", type=int, default=8192)
parser.add_argument("--width", type=int, default=4096)
parser.add_argument("--compile", action="store_true")
options = parser.parse_args()

is_distributed = "LOCAL_RANK" in os.environ
card = torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0")))
torch.cuda.set_device(card)
layers = [torch.nn.Linear(options.width, options.width, bias=False) for _ in range(4)]
model = torch.nn.Sequential(*(it for layer in layers for it in (layer, torch.nn.GELU()))).cuda()
if is_distributed:
    torch.distributed.init_process_group("nccl", device_id=card)
    model = torch.nn.parallel.DistributedDataParallel(model)
if options.compile:
    model = torch.compile(model)
optimizer = torch.optim.AdamW(model.parameters())
for _ in range(3):
    optimizer.zero_grad()
    model(torch.randn(options.batch, options.width, device="cuda")).mean().backward()
    optimizer.step()
# In one write, since torchrun's ranks share an unbuffered stdout.
sys.stdout.write(f"trained {len(optimizer.state)} of {len(layers)} tensors\n")
if is_distributed:
    torch.distributed.barrier()
    torch.distributed.destroy_process_group()
