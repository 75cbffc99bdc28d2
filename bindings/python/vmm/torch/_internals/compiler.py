"""Keeps functions away from `torch.compile`.

`torch.compiler.disable` does the same, but imports the compiler, which takes seconds, and adds a
wrapper to every call.
"""

from collections.abc import Callable
from typing import Any, TypeVar

from torch._C._dynamo.eval_frame import _FrameAction, _FrameExecStrategy, set_code_exec_strategy

Function = TypeVar("Function", bound=Callable[..., Any])


def never_compiled(function: Function) -> Function:
    """A call of it breaks the graph, and neither it nor what it calls is compiled."""
    return _skip(function, _FrameAction.SKIP)


def compiles_only_callees(function: Function) -> Function:
    """A call of it breaks the graph, and each function that it calls is compiled on its own."""
    return _skip(function, _FrameAction.DEFAULT)


def _skip(function: Function, for_callees: _FrameAction) -> Function:
    set_code_exec_strategy(function.__code__, _FrameExecStrategy(_FrameAction.SKIP, for_callees))
    vars(function).update(
        _torchdynamo_disable=True,
        _torchdynamo_disable_msg="vmm streams this layer's weights, so it needs a graph of its own",
    )
    return function
