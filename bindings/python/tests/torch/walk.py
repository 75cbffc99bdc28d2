"""A seeded random walk over a front end, against a model of every tensor's bytes.

The steps depend only on the seed and the front end's kind. Each is printed before it is taken,
so that the last ones are known after a crash too.
"""

import contextlib
import gc
import itertools
import random
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest
from support import MIB, device_bytes_in_use, filled, on_stand_in, torch
from walk_model import Graph, Place, Scope, Tensor

TAGS = ["weights", "state", "cache"]
MAX_TENSORS, MAX_GRAPHS, MAX_POOLS, MAX_DEPTH = 40, 4, 2, 3
MATRIX_BYTES = 64 * 64 * 4


def step(weight):
    """Makes a method a step. It returns False, having done nothing, where it does not apply."""

    def register(method):
        method.weight = weight
        return method

    return register


class Walk:
    def __init__(self, front_end, seed):
        self.front_end = front_end
        self.seed = seed
        self.random = random.Random(seed)
        self.tags = TAGS + ["default"] * front_end.whole_process
        front_end.make_known(self.tags)
        self.paused = set()
        self.tensors, self.graphs, self.pools, self.scopes = [], [], [], []
        self.numbers = itertools.count()
        self.streams = [torch.cuda.current_stream(), torch.cuda.Stream(), torch.cuda.Stream()]
        self.replay_stream = self.streams[0]
        self.workers = [ThreadPoolExecutor(1) for _ in range(2)]
        self.taken = []
        """The name of each step, and the device bytes in use after it."""

    def run(self, *, steps=None, seconds=None):
        deadline = seconds and time.monotonic() + seconds
        members = (each for kind in reversed(type(self).__mro__) for each in vars(kind).items())
        weights = {name: member.weight for name, member in members if hasattr(member, "weight")}
        try:
            while time.monotonic() < deadline if deadline else len(self.taken) < steps:
                (name,) = self.random.choices(list(weights), list(weights.values()))
                if self.allows(name) and getattr(self, name)() is not False:
                    self.after_step()
                    self.taken.append((name, device_bytes_in_use() if on_stand_in else None))
            self.finish()
        except BaseException as error:
            self.say(f"FAILED: {error!r}")
            raise

    def allows(self, name):
        return True

    def after_step(self):
        self.check_mappings()

    def say(self, text):
        print(f"seed {self.seed} step {len(self.taken)}: {text}", flush=True)

    # The model.

    def is_awake(self, *places):
        return all(place.tag not in self.paused for place in places)

    def outside(self):
        """Where a tensor goes that is made in no scope."""
        in_default = self.front_end.whole_process and "default" not in self.paused
        return Place("default") if in_default else Place()

    def place_on_main_thread(self):
        return (self.scopes and self.scopes[-1].place) or self.outside()

    def place_on_workers(self):
        return next((s.place for s in reversed(self.scopes) if s.all_threads), self.outside())

    def awake_tensors(self, min_size=0):
        return [t for t in self.tensors if self.is_awake(t.place) and len(t.data) >= min_size]

    def awake_graphs(self):
        return [g for g in self.graphs if self.is_awake(*(t.place for t in g.tensors))]

    def unused_tensors(self):
        return [t for t in self.tensors if all(t not in graph.tensors for graph in self.graphs)]

    def note_pause(self, tags):
        self.paused.update(tags or self.tags)
        for tensor in self.tensors:
            if not self.is_awake(tensor.place) and not tensor.place.kept:
                tensor.expected = None

    def note_resume(self, tags):
        resumed = self.paused.intersection(tags or self.tags)
        self.paused -= resumed
        self.check_mappings()
        for tensor in self.tensors:
            if tensor.place.tag in resumed:
                tensor.check_bytes()

    def check_mappings(self):
        if not (on_stand_in and self.front_end.unmaps):
            return
        for tensor in self.tensors:
            awake = self.is_awake(tensor.place)
            if tensor.is_mapped() != [awake, awake]:
                raise AssertionError(f"{tensor} is {'not' if awake else 'still'} mapped")

    # Random choices.

    def any_of(self, choices):
        return self.random.choice(choices) if choices else None

    def any_size(self):
        """PyTorch takes each of these ranges from segments of another kind."""
        ranges = [(1, 4096), (4096, MIB), (MIB, 10 * MIB), (10 * MIB, 24 * MIB)]
        return self.random.randint(*self.random.choices(ranges, [6, 8, 4, 1])[0])

    def any_value(self):
        """Not 0, which new memory holds, and not 255, which the stand-in's products write."""
        return self.random.randint(1, 254)

    def any_place(self, tags):
        tag = self.any_of([tag for tag in TAGS if tag in tags])
        return tag and Place(tag, self.front_end.keeps(tag, self.random.random() < 0.7))

    def any_awake_place(self):
        return self.any_place(set(TAGS) - self.paused)

    def any_tags(self):
        return self.random.sample(self.tags, self.random.randint(0, 2)) or None

    def tags_to_pause(self):
        return self.any_tags()

    def tags_to_resume(self):
        return self.any_tags()

    # Tensors.

    def planned(self, place):
        """A function that makes a tensor. Its random choices are made now, on this thread."""
        number, size, value = next(self.numbers), self.any_size(), self.any_value()
        self.say(f"make tensor {number} ({size} bytes, {place})")
        expected = numpy.full(size, value, numpy.uint8)
        return lambda: Tensor(number, filled(size, value), place, expected)

    def in_region(self, place, function):
        with self.front_end.region(*place):
            return function()

    def has_room_in(self, place):
        return place is not None and self.is_awake(place) and len(self.tensors) < MAX_TENSORS

    @step(14)
    def allocate(self):
        place = self.place_on_main_thread()
        if not self.has_room_in(place):
            return False
        self.tensors.append(self.planned(place)())
        return True

    @step(8)
    def allocate_in_region(self):
        place = self.any_awake_place()
        if not self.has_room_in(place):
            return False
        self.say("in a region of its own:")
        self.tensors.append(self.in_region(place, self.planned(place)))
        return True

    @step(3)
    def allocate_on_worker(self):
        place = self.place_on_workers()
        if not self.has_room_in(place):
            return False
        self.say("on a worker:")
        self.tensors.append(self.any_of(self.workers).submit(self.planned(place)).result())
        return True

    @step(3)
    def allocate_in_region_on_worker(self):
        place = self.any_awake_place()
        if not self.has_room_in(place):
            return False
        self.say("in a region on a worker:")
        worker = self.any_of(self.workers)
        self.tensors.append(worker.submit(self.in_region, place, self.planned(place)).result())
        return True

    @step(1)
    def allocate_in_paused_tag(self):
        # A pause does nothing to a tag, or to a kind of backup in it, that has never had memory.
        used = [t.place for t in self.tensors if t.place.tag in self.paused.intersection(TAGS)]
        place, size = self.any_of(used), self.any_size()
        if place is None or not self.front_end.unmaps:
            return False
        self.say(f"be refused {size} bytes in {place}")
        with pytest.raises(RuntimeError, match=place.tag), self.front_end.region(*place):
            torch.empty(size, dtype=torch.uint8, device="cuda")
        return True

    @step(2)
    def allocate_during_other_calls(self):
        place = self.any_awake_place()
        if not self.has_room_in(place):
            return False
        calls = {"empty_cache": torch.cuda.empty_cache}
        for name in sorted(self.front_end.calls & {"trim", "prepare"}):
            calls[name] = lambda name=name: getattr(self.front_end.api, name)(place.tag)
        name = self.any_of(list(calls))
        self.say(f"in regions on a worker, during {name}:")
        worker = self.any_of(self.workers)
        futures = [worker.submit(self.in_region, place, self.planned(place)) for _ in range(4)]
        for _ in futures:
            calls[name]()
        self.tensors += [future.result() for future in futures]
        return True

    @step(18)
    def free(self):
        tensor = self.any_of(self.unused_tensors())
        if tensor is None:
            return False
        self.say(f"free {tensor}")
        self.tensors.remove(tensor)
        return True

    @step(4)
    def free_after_use_on_side_stream(self):
        tensor = self.any_of([t for t in self.unused_tensors() if self.is_awake(t.place)])
        if tensor is None:
            return False
        self.say(f"write to {tensor} on a side stream, and free it")
        with torch.cuda.stream(self.any_of(self.streams[1:])):
            tensor.write(self.any_value(), 0, len(tensor.data))
        self.tensors.remove(tensor)
        return True

    @step(8)
    def write(self):
        tensor = self.any_of(self.awake_tensors())
        if tensor is None:
            return False
        start, stop = sorted(self.random.sample(range(len(tensor.data) + 1), 2))
        self.say(f"write to [{start}:{stop}] of {tensor}")
        tensor.write(self.any_value(), start, stop)
        return True

    @step(5)
    def read(self):
        tensor = self.any_of(self.awake_tensors())
        if tensor is None:
            return False
        self.say(f"read {tensor}")
        tensor.check_bytes()
        return True

    def planned_product(self):
        """A function that multiplies the first bytes of a tensor with themselves."""
        dtype = self.any_of([torch.float32, torch.bfloat16])
        with_bias = self.random.random() < 0.5

        def product(data):
            matrix = data[:MATRIX_BYTES].view(dtype)[: 64 * 64].view(64, 64)
            return torch.addmm(matrix[0], matrix, matrix) if with_bias else matrix @ matrix

        return product

    @step(5)
    def multiply(self):
        tensor = self.any_of(self.awake_tensors(MATRIX_BYTES))
        if tensor is None or not self.is_awake(self.place_on_main_thread()):
            return False
        self.say(f"multiply {tensor}, into {self.place_on_main_thread()}")
        self.planned_product()(tensor.use())
        return True

    @step(3)
    def change_stream(self):
        index = self.random.randrange(len(self.streams))
        self.say(f"change to stream {index}")
        torch.cuda.set_stream(self.streams[index])

    # Scopes.

    def enter(self, name, context, place, *, all_threads=False):
        if len(self.scopes) == MAX_DEPTH:
            return False
        self.say(f"enter {name}")
        exit_stack = contextlib.ExitStack()
        exit_stack.enter_context(context())
        self.scopes.append(Scope(name, exit_stack, place, all_threads))
        return True

    @step(4)
    def enter_region(self):
        place = self.any_awake_place()
        return place is not None and self.enter(
            f"region {place}", lambda: self.front_end.region(*place), place
        )

    @step(1)
    def enter_region_for_all_threads(self):
        place = self.any_awake_place()
        return place is not None and self.enter(
            f"region {place} for all threads",
            lambda: self.front_end.region(*place, all_threads=True),
            place,
            all_threads=True,
        )

    @step(2)
    def enter_disable(self):
        return "disable" in self.front_end.calls and self.enter(
            "disable", self.front_end.api.disable, Place()
        )

    @step(2)
    def enter_pool(self):
        if self.scopes:
            return False
        if len(self.pools) < MAX_POOLS:
            self.pools.append(torch.cuda.MemPool())
        index = self.random.randrange(len(self.pools))
        return self.enter(f"pool {index}", lambda: torch.cuda.use_mem_pool(self.pools[index]), None)

    @step(12)
    def leave(self):
        if not self.scopes:
            return False
        self.say(f"leave {self.scopes[-1].name}")
        self.scopes.pop().exit_stack.close()
        return True

    @step(1)
    def drop_pool(self):
        if self.scopes or not self.pools:  # PyTorch aborts if any pool is in use.
            return False
        self.say("drop pool 0")
        del self.pools[0]
        return True

    # Graphs.

    @step(3)
    def capture_in_tag(self):
        place = self.any_awake_place()
        return place is not None and self.capture(
            place, lambda graph, pool: self.front_end.graph(graph, *place, pool=pool)
        )

    @step(1)
    def capture_outside(self):
        return not self.scopes and self.capture(self.outside(), torch.cuda.graph)

    def extras_for_capture(self):
        """A product for the graph, and the place of a region inside it. Either may be None."""
        has_blas = any(name == "multiply" for name, _ in self.taken)  # A capture cannot start it.
        product = self.planned_product() if has_blas and self.random.random() < 0.5 else None
        return product, self.any_awake_place() if self.random.random() < 0.2 else None

    def capture(self, place, context):
        source = self.any_of(self.awake_tensors(MATRIX_BYTES))
        if source is None or len(self.graphs) == MAX_GRAPHS:
            return False
        partner = self.any_of([None, *(graph for graph in self.graphs if graph.place == place)])
        pool = self.any_of([None, torch.cuda.graph_pool_handle()])
        product, inner = self.extras_for_capture()
        number, value, cuda_graph = next(self.numbers), self.any_value(), torch.cuda.CUDAGraph()
        self.say(
            f"capture graph {number} ({place}) from {source}"
            + (f", in the pool of {partner}" if partner else ", in a named pool" * bool(pool))
            + ", with a product" * bool(product)
            + f", with a region {inner}" * bool(inner)
        )

        def output(data, where):
            return Tensor(next(self.numbers), data, where, None)

        with context(cuda_graph, partner.cuda_graph.pool() if partner else pool):
            copy = output(source.data.clone(), place)
            outputs = [output(filled(self.any_size(), value), place)]
            if inner:
                data = self.in_region(inner, lambda: filled(self.any_size(), value))
                outputs.append(output(data, inner))
            filled(self.any_size(), value)
            if product:
                product(source.data)
        for tensor in (copy, *outputs):
            tensor.pool = cuda_graph.pool()
            self.tensors.append(tensor)
        self.graphs.append(Graph(number, cuda_graph, place, source, copy, outputs, value))
        return True

    @step(8)
    def replay(self):
        graph = self.any_of(self.awake_graphs())
        if graph is None:
            return False
        self.say(f"replay {graph}")
        # Graphs share working memory, with each other and with later graphs' tensors.
        torch.cuda.current_stream().wait_stream(self.replay_stream)
        self.replay_stream = torch.cuda.current_stream()
        for tensor in self.tensors:
            is_later = tensor.pool == graph.copy.pool and tensor.number > graph.number
            is_there = self.is_awake(tensor.place) or not self.front_end.unmaps
            if is_later and is_there:
                tensor.use()
                tensor.expected = None
        graph.source.use()
        graph.cuda_graph.replay()
        if graph.source.expected is not None:
            graph.copy.expected = graph.source.expected.copy()
        for tensor in graph.filled:
            tensor.expected = numpy.full(len(tensor.data), graph.value, numpy.uint8)
        return True

    @step(2)
    def end_graph(self):
        graph = self.any_of(self.graphs)
        if graph is None:
            return False
        resets = self.random.random() < 0.5
        self.say(f"{'reset' if resets else 'drop'} {graph}")
        self.graphs.remove(graph)
        if resets:
            graph.cuda_graph.reset()
        return True

    # Giving memory back.

    @step(3)
    def empty_cache(self):
        self.say("empty_cache")
        torch.cuda.empty_cache()

    @step(4)
    def pause(self):
        tags = self.tags_to_pause()
        self.say(f"pause {tags or 'all'}")
        self.front_end.pause(tags)
        self.note_pause(tags)

    @step(8)
    def resume(self):
        if not self.paused:
            return False
        tags = self.tags_to_resume()
        self.say(f"resume {tags or 'all'}")
        self.front_end.resume(tags)
        self.note_resume(tags)
        return True

    @step(2)
    def swap(self):
        out, in_ = self.any_awake_place(), self.any_place(self.paused)
        if "swap" not in self.front_end.calls or None in (out, in_):
            return False
        self.say(f"swap {out.tag} for {in_.tag}")
        self.front_end.api.swap(out.tag, in_.tag)
        self.note_pause([out.tag])
        self.note_resume([in_.tag])
        return True

    @step(4)
    def trim_or_prepare(self):
        name, tags = self.any_of(["trim", "prepare"]), self.any_tags()
        if name not in self.front_end.calls:
            return False
        self.say(f"{name} {tags or 'all'}")
        getattr(self.front_end.api, name)(tags)
        return True

    @step(1)
    def keep(self):
        tensor = self.any_of([t for t in self.awake_tensors() if not t.place.kept])
        if tensor is None or "keep" not in self.front_end.calls:
            return False
        self.say(f"keep {tensor}")
        self.front_end.api.keep(tensor.data)
        tensor.place = tensor.place._replace(kept=True)
        return True

    def finish(self):
        while self.leave():
            pass
        while self.resume():
            pass
        self.say("read all")
        for tensor in self.tensors:
            tensor.check_bytes()
        torch.cuda.synchronize()

    def bytes_left_after_freeing_all(self):
        self.say("free all, and pause all")
        for worker in self.workers:
            worker.shutdown()
        for objects in (self.graphs, self.tensors, self.pools):
            objects.clear()
        gc.collect()
        torch._C._cuda_clearCublasWorkspaces()
        torch.cuda.empty_cache()
        self.front_end.pause(None)
        return device_bytes_in_use()
