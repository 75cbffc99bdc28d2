"""The ways to pause tensors, behind one interface for the walk."""

import contextlib

from support import torch


class PlainPyTorch:
    """Pauses nothing. A walk that fails on it has found a fault in PyTorch or in the walk."""

    unmaps = False
    whole_process = False
    calls = frozenset()
    """Those that not every front end has."""

    def make_known(self, tags):
        """A call may name them from now on, although they have had no memory."""

    def keeps(self, tag, wanted):
        """Whether a region of `tag` keeps its contents, if it is asked for `wanted`."""
        return wanted

    def region(self, tag, kept, **options):
        return contextlib.nullcontext()

    def graph(self, graph, tag, kept, **options):
        return torch.cuda.graph(graph, **options)

    def pause(self, tags):
        """`tags` is a list, or None for all."""

    def resume(self, tags):
        pass


class VmmTorch(PlainPyTorch):
    unmaps = True
    calls = frozenset({"trim", "prepare", "swap", "keep"})

    def __init__(self):
        import vmm.torch

        self.api = vmm.torch

    def make_known(self, tags):
        for tag in tags:
            with self.api.region(tag):
                pass

    def keeps(self, tag, wanted):
        return tag != "cache"

    def region(self, tag, kept, **options):
        return self.api.region(tag, contents="keep" if kept else "discard", **options)

    def graph(self, graph, tag, kept, **options):
        return self.api.graph(graph, tag, contents="keep" if kept else "discard", **options)

    def pause(self, tags):
        self.api.pause(tags)

    def resume(self, tags):
        self.api.resume(tags)


class VmmTorchWithChangingOptions(VmmTorch):
    """Each call asks for the contents that its own tensors need, whatever else its tag holds."""

    def __init__(self):
        super().__init__()
        self.discards_as = "discard"
        self.omits_default = False
        """Whether a call leaves `contents` out where its tensors are to be kept anyway."""
        self.other_options = {}
        self.discarding = set()
        """The tags in which a call that names no contents may lose its tensors."""

    def keeps(self, tag, wanted):
        return wanted

    def options_for(self, tag, kept):
        if not kept:
            self.discarding.add(tag)
        elif self.omits_default and tag not in self.discarding:
            return self.other_options
        return {"contents": "keep" if kept else self.discards_as, **self.other_options}

    @contextlib.contextmanager
    def region(self, tag, kept, **options):
        with self.api.region(tag, **self.options_for(tag, kept), **options):
            if kept:
                self.discarding.discard(tag)
            yield

    def graph(self, graph, tag, kept, **options):
        """The contents of a graph do not pass on to later regions."""
        contents = "keep" if kept else self.discards_as
        return self.api.graph(graph, tag, contents=contents, **self.other_options, **options)

    def adopt(self, owner, tag, kept):
        self.api.adopt(owner, tag, **self.options_for(tag, kept))


class MemorySaver(PlainPyTorch):
    """Whichever `torch_memory_saver` is first on the path: the drop-in or the original."""

    unmaps = True
    calls = frozenset({"disable"})

    def __init__(self, hook_mode, *, whole_process=False):
        from torch_memory_saver import torch_memory_saver

        self.api = torch_memory_saver
        self.api.hook_mode = self.hook_mode = hook_mode
        self.whole_process = whole_process

    def region(self, tag, kept, **options):
        return self.api.region(tag, enable_cpu_backup=kept, **options)

    def graph(self, graph, tag, kept, **options):
        return self.api.cuda_graph(graph, tag=tag, enable_cpu_backup=kept, **options)

    def pause(self, tags):
        for tag in tags or [None]:
            self.api.pause(tag)

    def resume(self, tags):
        for tag in tags or [None]:
            self.api.resume(tag)


FRONT_ENDS = {
    "plain": PlainPyTorch,
    "vmm": VmmTorch,
    "torch_mode": lambda: MemorySaver("torch"),
    "preload_mode": lambda: MemorySaver("preload"),
    "whole_process": lambda: MemorySaver("preload", whole_process=True),
}

# What a front end's process must start with.
PRELOADED = {"preload_mode", "whole_process"}
VARIABLES = {"whole_process": {"TMS_INIT_ENABLE": "1", "TMS_INIT_ENABLE_CPU_BACKUP": "1"}}
