"""Several processes under torchrun, with the weights sharded by FSDP2. With one process all of this does nothing."""

import os

import torch
from torch import Tensor, distributed, nn

from hysparse.error import Error


def join(choice: str) -> torch.device:
    """This process's device."""
    if choice == "cuda" and not torch.cuda.is_available():
        raise Error("PyTorch finds no CUDA device", "device")
    device = torch.device("cpu")
    if choice != "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if int(os.environ.get("WORLD_SIZE", 1)) > 1 and not distributed.is_initialized():
        distributed.init_process_group("nccl" if device.type == "cuda" else "gloo")
    return device


def leave() -> None:
    if distributed.is_initialized():
        distributed.destroy_process_group()


def count() -> int:
    return distributed.get_world_size() if distributed.is_initialized() else 1


def rank() -> int:
    return distributed.get_rank() if distributed.is_initialized() else 0


def meet() -> None:
    if count() > 1:
        distributed.barrier()


def total(values: Tensor) -> Tensor:
    if count() > 1:
        distributed.all_reduce(values)
    return values


def mean(values: Tensor) -> Tensor:
    return total(values) / count()


def shard(model: nn.Module, device: torch.device) -> None:
    if count() > 1:
        from torch.distributed.fsdp import fully_shard  # slow to import

        mesh = distributed.init_device_mesh(device.type, (count(),))
        for module in (*model.model.layers, model):
            fully_shard(module, mesh=mesh)


def whole(tensor: Tensor) -> Tensor:
    """Every process must ask for a sharded tensor together."""
    return tensor.full_tensor() if hasattr(tensor, "full_tensor") else tensor


def local(tensor: Tensor) -> Tensor:
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


def placed(tensor: Tensor, like: Tensor) -> Tensor:
    """A whole tensor, sharded as `like` is."""
    if not hasattr(like, "device_mesh"):
        return tensor.to(like.device)
    return distributed.tensor.distribute_tensor(tensor, like.device_mesh, like.placements, src_data_rank=None)
