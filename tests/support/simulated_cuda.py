"""Two pretend GPUs, so that the code for real ones runs where there are none.

Tensors are CPU tensors with a mark. As on CUDA, operands must share a device, numpy cannot see
them, a copy to the host holds rubbish until it is waited for, and a copy from the host may read its
source as late as that. The lookup is plain torch, with the faults and the rounding that the source
of FBGEMM 1.8's CUDA kernels has. This says nothing of speed, and is not a GPU.
"""

import torch
from fbgemm_gpu.split_embedding_configs import SparseType
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from tests.support.oracle import BITS, FLOATS, decode

CPU = torch.device("cpu")
ON_DEVICE = 0  # FBGEMM's placement
MEAN, UNPOOLED = 1, 2  # its pooling modes


def device_of(tensor):
    return vars(tensor).get("gpu", CPU)


class SimulatedCuda(TorchFunctionMode):
    """A torch mode with two pretend GPUs. `log` has `("kernel", device)` for each lookup, and
    `("wait", device)` for each time that the host would block."""

    def __init__(self, monkeypatch):
        super().__init__()
        self.log = []
        self.capability = (8, 0)
        self.capturing = False
        self._arriving, self._leaving, self._pinned = [], [], []
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: self.capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "Pretend GPU")
        monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: self.capturing)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
        monkeypatch.setattr(torch.cuda, "synchronize", self.wait)
        monkeypatch.setattr(torch.cuda, "current_stream", lambda device: _Stream(self, device))

    def wait(self, device):
        self.log.append(("wait", str(device)))
        for source, sent in self._leaving:
            assert torch.equal(source, sent), "a pinned tensor changed before its copy had read it"
        self._leaving.clear()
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
            return args[0] if self._is_pinned(args[0]) else self._pin(args[0].clone())
        if kwargs.pop("pin_memory", False):
            return self._pin(function(*args, **kwargs))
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
            self.log.append(("kernel", str(device)))
            if device != CPU:
                if self.capability < (8, 0):
                    raise RuntimeError("CUDA error: no kernel image is available for execution\n")
                return _marked(_look_up(*args), device)
        result = function(*args, **kwargs)
        for leaf in tree_leaves(result):
            if isinstance(leaf, torch.Tensor) and device != CPU:
                _marked(leaf, device)
        return result

    def _copy(self, tensor, device, non_blocking=False):
        source = device_of(tensor)
        if source == device:
            return tensor
        if not non_blocking or (source == CPU and not self._is_pinned(tensor)):
            self.wait(device if source == CPU else source)
        elif device == CPU:
            target = torch.full_like(tensor, 77)
            self._arriving.append((source, target, tensor.clone()))
            return target
        elif source == CPU:
            self._leaving.append((tensor, tensor.clone()))
        return _marked(tensor.clone(), device)

    def _pin(self, tensor):
        self._pinned.append(tensor.untyped_storage())
        return tensor

    def _is_pinned(self, tensor):
        """By address, as CUDA tells: a view that was made through numpy is pinned too."""
        within = (0 <= tensor.data_ptr() - s.data_ptr() < s.nbytes() for s in self._pinned)
        return not tensor.numel() or any(within)


def _look_up(buffer, _, placements, starts, types, edges, *rest):
    ids, offsets, pooling, weights, output, _, _, alignment = rest[6:]
    assert (placements == ON_DEVICE).all()
    assert ids.dtype == offsets.dtype == torch.int32, "the kernel would cut the ids to 32 bits"
    dtype, samples = SparseType.from_int(output).as_dtype(), (len(offsets) - 1) // len(types)
    widths = edges.diff().tolist()
    assert (len(ids) * widths[0] if pooling == UNPOOLED else samples * sum(widths)) < 2**31
    answers = []
    for table, columns in enumerate(widths):
        data_type = SparseType.from_int(int(types[table])).name
        assert (data_type, dtype) != ("INT2", torch.float32), "it writes 4 of each 16 columns"
        bags = offsets[table * samples : (table + 1) * samples + 1].long()
        mine = ids[bags[0] : bags[-1]].long()
        rows = _rows(buffer[starts[table] :], data_type, columns, alignment, mine.clamp(min=0))
        rows[mine == -1] = 0
        if pooling != UNPOOLED:
            rows = rows if weights is None else rows * weights[bags[0] : bags[-1], None]
            sample_of = torch.arange(samples).repeat_interleave(bags.diff())
            rows = torch.zeros(samples, columns).index_add(0, sample_of, rows)
            if pooling == MEAN:
                rows *= bags.diff().clamp(min=1).float().reciprocal()[:, None]
        answers.append(rows)
    return torch.cat(answers, 0 if pooling == UNPOOLED else 1).to(dtype)  # ties go to even


def _rows(table, data_type, columns, alignment, ids):
    """Integer rows are decoded in FP16, in which a scale of 128 or more overflows."""
    floats = data_type in FLOATS
    size = columns * FLOATS[data_type].itemsize if floats else 4 + columns * BITS[data_type] // 8
    stored = table[ids[:, None] * -(-size // alignment) * alignment + torch.arange(size)]
    rows = decode(stored, data_type, columns)
    if floats:
        return rows.float()
    rows[stored[:, :2].flatten().view(torch.float16).abs() >= 128] = torch.nan
    return rows.half().float()


class _Stream:
    """A pretend CUDA stream, which also serves as its own event."""

    def __init__(self, cuda, device):
        self.synchronize = lambda: cuda.wait(device)

    def record_event(self):
        return self


def _marked(tensor, device):
    vars(tensor).update(gpu=device)
    return tensor
