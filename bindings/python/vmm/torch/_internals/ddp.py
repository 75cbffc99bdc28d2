"""DDP keeps a copy of the gradients in buckets, which Python cannot reach and so cannot move."""

from collections.abc import Callable
from typing import Any

import torch

from .scope import Target, scope_of


def put_buckets_in_tag(module: Any, target_of: Callable[[Any, int], Target | None]) -> None:
    """DDP makes its buckets anew before its second training step. This does that in a region."""
    if not isinstance(module, torch.nn.parallel.DistributedDataParallel):
        return

    def rebuild(ddp: Any, inputs: object) -> None:
        target = target_of(ddp, ddp.device.index)
        # The rebuild is a collective. With uneven inputs DDP runs another just before it.
        if target is not None and torch.is_grad_enabled() and not ddp._join_config.enable:
            with scope_of(target):
                ddp._has_rebuilt_buckets |= ddp.reducer._rebuild_buckets()
        if ddp._has_rebuilt_buckets:
            hook.remove()

    will_rebuild = module.static_graph or not module.find_unused_parameters
    if will_rebuild and not module._has_rebuilt_buckets and module.device.type == "cuda":
        hook = module.register_forward_pre_hook(rebuild)
