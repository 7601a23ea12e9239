"""Copies between devices that do not make the host wait."""

import torch

from shardplan import BatchError, ModelError

HOST = torch.device("cpu")


def move(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """`tensor` on `device`. Only a copy to the host waits, since the host reads it next."""
    if tensor.device == device:
        return tensor
    if device.type == "cuda" and tensor.is_cpu:
        if torch.cuda.is_current_stream_capturing():
            raise ModelError(
                "a sharded module cannot be captured in a CUDA graph, which would replay this "
                "batch's ids for ever. Capture only the dense layers, as torch.compile does"
            )
        # A copy from pageable memory waits for the stream. `pin_memory()` would not copy a pinned
        # tensor, which its owner may free or refill before the GPU has read it.
        staged = torch.empty(tensor.shape, dtype=tensor.dtype, device=HOST, pin_memory=True)
        tensor = staged.copy_(tensor)
    return tensor.to(device, non_blocking=device.type == "cuda")


def to_host(*tensors: torch.Tensor) -> list[torch.Tensor]:
    """Copies these tensors to the CPU, with one wait for all."""
    if any(tensor.is_meta for tensor in tensors):
        raise BatchError("the batch is on the meta device, so it has no ids")
    copies = [tensor.to(HOST, non_blocking=True) for tensor in tensors]
    for device in {tensor.device for tensor in tensors if tensor.is_cuda}:
        torch.cuda.current_stream(device).synchronize()
    return copies
