"""Two pretend GPUs, so that the code for real ones runs where there are none.

Tensors are CPU tensors with a mark. As on CUDA, operands must share a device, numpy cannot see
them, and a copy to the host holds rubbish until it is waited for. The kernels are the CPU's, so
this says nothing of FBGEMM's CUDA kernels, nor of speed.
"""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

CPU = torch.device("cpu")
ON_DEVICE, ON_HOST = 0, 3  # FBGEMM's placements


def device_of(tensor):
    return vars(tensor).get("gpu", CPU)


class SimulatedCuda(TorchFunctionMode):
    """A torch mode with two pretend GPUs. `log` has `("kernel", device)` for each lookup, and
    `("wait", device)` for each time that the host would block."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.log = []
        self._arriving = []
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "synchronize", self.wait)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: _Stream(self, device))

    def wait(self, device):
        self.log.append(("wait", str(device)))
        for source, target, data in self._arriving:
            if source == device:
                target.copy_(data)
        self._arriving = [copy for copy in self._arriving if copy[0] != device]

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        name = getattr(function, "__name__", "")
        if name == "__get__" and function.__self__.__name__ in ("device", "is_cpu", "is_cuda"):
            device = device_of(args[0]) if args[0].device == CPU else args[0].device
            facts = {"device": device, "is_cpu": device == CPU, "is_cuda": device.type == "cuda"}
            return facts[function.__self__.__name__]
        if name == "pin_memory":
            return _marked(args[0].clone(), CPU, pinned=True)
        if name == "cpu":
            return self._copy(args[0], CPU)
        if name == "to" and len(args) > 1 and isinstance(args[1], torch.device):
            return self._copy(*args, **kwargs)
        devices = {device_of(x) for x in tree_leaves((args, kwargs)) if isinstance(x, torch.Tensor)}
        if kwargs.get("device") is not None and torch.device(kwargs["device"]).type == "cuda":
            devices = {torch.device(kwargs.pop("device"))}
        assert len(devices) <= 1 or name == "copy_", f"{function} has operands on {devices}"
        device = device_of(args[0]) if name == "copy_" else next(iter(devices), CPU)
        if device != CPU:
            assert name not in ("numpy", "item", "tolist", "__int__", "__bool__"), f"{name} waits"
        if "int_nbit_split_embedding" in name:
            args = self._kernel_arguments(device, *args)
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and device != CPU:
                _marked(leaf, device)
        return result

    def _copy(self, tensor, device, non_blocking=False):
        source = device_of(tensor)
        if source == device:
            return tensor
        if not non_blocking or (source == CPU and not vars(tensor).get("pinned")):
            self.wait(device if source == CPU else source)
        elif device == CPU:
            target = torch.full_like(tensor, 77)
            self._arriving.append((source, target, tensor.clone()))
            return target
        return _marked(tensor.clone(), device)

    def _kernel_arguments(self, device, weights, managed, placements, *rest):
        self.log.append(("kernel", str(device)))
        if device != CPU:
            ids, offsets = rest[9:11]
            assert (placements == ON_DEVICE).all()
            assert ids.dtype == offsets.dtype == torch.int32
        return weights, managed, torch.full_like(placements, ON_HOST), *rest


class _Stream:
    """A pretend CUDA stream, which also serves as its own event."""

    def __init__(self, cuda, device):
        self.synchronize = lambda: cuda.wait(device)

    def record_event(self):
        return self


def _marked(tensor, device, **marks):
    vars(tensor).update(gpu=device, **marks)
    return tensor
