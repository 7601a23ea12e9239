"""Copies between devices that do not make the host wait."""

import torch

from shardplan import BatchError

HOST = torch.device("cpu")


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` on `device`. Only a copy to the host waits, since the host reads it next."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        # A copy from pageable memory waits for the stream.
        tensor = tensor.pin_memory()
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_host(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """All of them on the CPU, for one wait."""
    if any(tensor.is_meta for tensor in tensors):
        raise BatchError("the batch is on the meta device, so it has no ids")
    copies = [tensor.to(HOST, non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies
