"""Holds a model's gate for all of a call, so that the call sees one version, and times the call."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from threading import get_ident
from time import perf_counter
from typing import Any

import torch
from torch import nn
from torch._dynamo.eval_frame import skip_code
from torch._dynamo.symbolic_convert import InstructionTranslator

from shardplan_torch._arguments import check_model
from shardplan_torch._counters import Histogram
from shardplan_torch._fused.threads import as_caller, callers
from shardplan_torch._lookup.gate import Gate
from shardplan_torch._modules.collections import ShardedCollection
from shardplan_torch._modules.host import Host

_gates: weakref.WeakKeyDictionary[nn.Module, dict[Gate, Histogram]] = weakref.WeakKeyDictionary()


@contextmanager
def one_version(model: nn.Module) -> Iterator[None]:
    """Keeps a sharded model at one version, for as long as this thread is inside the block.

    A call of the model does that by itself. This is for other entry points, such as a `predict`
    method, and for several calls that must agree. It also works as a decorator. The block counts as
    one call in `metrics`. For a model that is not sharded it does nothing.
    """
    check_model(model)
    if (gates := _gates.get(model)) is None:
        hosts = {m.host for m in model.modules() if isinstance(m, ShardedCollection)}
        gates = _gates[model] = {
            x.gate: x.tally.calls for x in sorted(hosts, key=lambda x: id(x.gate))
        }
    start = perf_counter()
    with as_caller(), ExitStack() as held:
        for gate in gates:
            held.enter_context(gate.calls.enter())
        yield
    for gate, times in gates.items():
        if not gate.calls.is_held_by_this_thread():
            times.add(perf_counter() - start)


def gate_calls(model: nn.Module, host: Host) -> None:
    """Makes each call of the model hold the gate, with its hooks, outside any compiled graph."""
    _gates.clear()
    if isinstance(model, ShardedCollection):
        return
    # Weakly, so that a model that is dropped gives its memory back at once.
    reference, earlier = weakref.ref(model), vars(model).get("_call_impl")
    door, times = host.gate.calls, host.tally.calls

    def call(*args: Any, **kwargs: Any) -> Any:
        own: Any = reference()
        inner = earlier or type(own)._call_impl.__get__(own)
        if torch.compiler.is_dynamo_compiling():  # it is a part of some other function's graph
            if _is_full_graph():
                return inner(*args, **kwargs)
            torch._dynamo.graph_break()
        start, lock = perf_counter(), door.enter()
        is_whole = not lock._is_owned()  # type: ignore[attr-defined]  # or part of `one_version`
        try:
            callers.add(get_ident())
            with lock:
                answer = inner(*args, **kwargs)
        finally:
            if is_whole:
                callers.discard(get_ident())
        if is_whole:
            times.add(perf_counter() - start)
        return answer

    def forward(input: Any) -> Any:
        return nn.Sequential.forward(reference(), input)  # type: ignore[arg-type, no-untyped-call]

    skip_code(call.__code__)  # torch.compile then starts its graph inside the `with`
    vars(model)["_call_impl"] = call
    if type(model).forward is nn.Sequential.forward:
        # For a `forward` of its own, torch.compile would start its graph outside the call.
        vars(model).setdefault("forward", forward)


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_full_graph() -> bool:
    """Whether dynamo is tracing a graph that may not be broken. No graph can hold a lock, so one
    that may not be broken leaves the gate to its caller."""
    return InstructionTranslator.current_tx().one_graph
