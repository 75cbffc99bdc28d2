"""Follows a backward pass from one part of a model to the next."""

import weakref
from collections.abc import Callable

import torch

from . import tensors

next_node_number: Callable[[], int] = torch.autograd._get_sequence_nr
"""Each thread numbers the nodes that it makes. A backward pass runs the highest number first."""

current_pass: Callable[[], int] = torch._C._current_graph_task_id


def is_in_backward_pass() -> bool:
    return current_pass() != -1


def before_backward_of(output: object, first_node: int, action: Callable[[], None]) -> None:
    """Calls `action` before a backward pass enters the nodes that have made `output`.

    Nodes with numbers below `first_node` do not count: they belong to an input that was passed on.
    """
    with tensors.without_subclass_overrides():
        # A later write to a view replaces the view's node, and keeps that of its base.
        results = [
            each for tensor in tensors.tensors_among(output) for each in tensors.and_base(tensor)
        ]
        nodes = {result.grad_fn for result in results}
    for node in nodes:
        if node is not None and node._sequence_nr() >= first_node:
            node.register_prehook(lambda _: action())


def after_current_pass(action: Callable[[], None]) -> None:
    """Calls `action` once, on any thread. A pass that fails only destroys its callbacks."""

    def callback() -> None:
        call_once()

    call_once = weakref.finalize(callback, action)
    torch.autograd.Variable._execution_engine.queue_callback(callback)
