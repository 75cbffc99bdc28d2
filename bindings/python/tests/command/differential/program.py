"""The state of the random program, and the one way in which its steps call the driver.

What a step does depends on the seed, on the number of devices and on nothing that the driver
answers. A call whose argument the driver has refused to make is in the trace as skipped. So the
traces of two drivers have the same lines, however much they disagree.
"""

import contextlib
import copy
import random
from concurrent.futures import ThreadPoolExecutor

from .arguments import Absent, Answer, Named, New, marshal, outputs_among
from .callers import Block, Driver, OtherThread, SecondProcess, ThisThread
from .objects import SPECIAL_STREAMS, Context, Pool, pool_properties

SKIPPED = "skipped"
CHANCE_OF_SLEEP = 0.006  # Before each call, in a run with sleeps.
NO_CONTEXT = Named("none", 0)


class Program:
    def __init__(self, binding, write, interrupt):
        self.driver = Driver(binding)
        self.write, self.interrupt = write, interrupt
        self.threads = [ThisThread("main", self.driver)]
        self.threads += [OtherThread(f"thread{i}", self.driver) for i in (1, 2)]
        self.racers = [ThreadPoolExecutor(1) for _ in range(5)]
        self.caller, self.context = self.threads[0], None
        self.second = self.second_context = None
        self.primaries, self.created_contexts = [], []
        self.default_pools, self.current_pools, self.created_pools = [], [], []
        # After `cuMemFree` driver 580 goes on counting a pool's buffer as used. So only buffers of
        # these pools are freed in that way, and no step asks for their statistics.
        self.uncounted_pools = []
        self.buffers, self.handles, self.graphs = [], [], []
        self.buffer_ids = {}
        self.host_pages, self.small_buffers = [], []
        self.is_capturing = False
        self.random, self._suffix, self._names = None, None, 0
        self._is_dry = False
        self._busy = None  # The caller, context and stream that have the last work.

    def begin_step(self, seed, number):
        self.random, self._suffix, self._names = random.Random(f"{seed} {number}"), number, 0

    def start(self):
        self.call("cuInit", 0)
        self.call("cuDeviceGetCount", count := Answer())
        for device in range(min(count.value or 1, 2)):
            self.primaries.append(context := Context(f"primary{device}", device))
            self.retain(context)
            self.default_pools.append(pool := Pool(f"default_pool{device}", device))
            self.call("cuDeviceGetDefaultMemPool", New(pool), device)
            self.uncounted_pools.append(pool := Pool(f"uncounted_pool{device}", device))
            self.call("cuMemPoolCreate", New(pool), pool_properties(device))
        self.current_pools = list(self.default_pools)
        self.context = self.primaries[0]

    def retain(self, context):
        context.retains += 1
        self.call("cuDevicePrimaryCtxRetain", New(context), context.device)

    def name(self, kind):
        """Tells which step has made the object."""
        self._names += 1
        return f"{kind}@{self._suffix}" + (f".{self._names}" if self._names > 1 else "")

    @property
    def device(self):
        return self.context.device

    @property
    def contexts(self):
        return self.primaries + self.created_contexts

    def any_stream(self):
        return self.random.choice([*SPECIAL_STREAMS, *self.context.streams * 2])

    def pick(self, candidates):
        candidates = list(candidates)
        return self.random.choice(candidates) if candidates else None

    def call(self, function, *arguments, on=None, waits=False):
        """Returns whether it has succeeded.

        Work is queued `on` a stream, behind all earlier work on any stream. With `waits` it has
        finished when this returns.
        """
        where = f"{self.caller.name}/{self.context or NO_CONTEXT}"
        text = f"{where} {function}({', '.join(map(str, arguments))})"
        try:
            if self._is_dry:
                raise Absent
            values = [marshal(argument) for argument in arguments]
            stream = None if on is None else marshal(on)
            self._prepare(stream)
        except Absent:
            self.write(f"{text} -> {SKIPPED}")
            return False
        status = self.caller.call(function, values, stream if waits else None)
        if stream is not None and not self.is_capturing:
            self._busy = (self.caller, self.context, stream)
        answers = [each.collect() for each in outputs_among(arguments)] if status == 0 else []
        self.write(" ".join([text, "->", str(status), *filter(None, answers)]))
        return status == 0

    def destroy(self, function, target, *arguments, on=None):
        if self.call(function, target, *arguments, on=on):
            target.value = None

    def observe(self, question, answer):
        """Puts in the trace what follows from several answers. None stands for no answer."""
        self.write(f"{self.caller.name} {question}() -> {SKIPPED if answer is None else answer}")

    def invite_sleep(self):
        """For a state that lasts only a few calls, and that a sleep would seldom meet."""
        if not self._is_dry:
            self.interrupt(0.5)

    def settle(self):
        """Waits for all work."""
        if self._busy and not self._is_dry:
            caller, context, stream = self._busy
            self._busy = None
            self._make_current(caller, context)
            self._quietly(caller, "cuStreamSynchronize", stream)

    def forget_current_contexts(self):
        for thread in self.threads:
            thread.context = None

    @contextlib.contextmanager
    def only_if(self, condition):
        """Otherwise the calls inside are skipped."""
        was_dry, self._is_dry = self._is_dry, self._is_dry or not condition
        yield
        self._is_dry = was_dry

    @contextlib.contextmanager
    def using(self, caller=None, context=None):
        before = self.caller, self.context
        self.caller, self.context = caller or self.caller, context or self.context
        yield
        self.caller, self.context = before

    def in_second_process(self):
        if self.second is None:
            self.second, self.second_context = SecondProcess(self.driver.binding), Context("own", 0)
            self._quietly(self.second, "cuInit", 0)
            self.second_context.value = self._make(self.second, "cuDevicePrimaryCtxRetain", 0)
        return self.using(self.second, self.second_context)

    def branch(self, name, write):
        """A program for a thread that runs beside others. It shares no buffer with them."""
        branch = copy.copy(self)
        branch.write, branch.interrupt = write, lambda chance: None
        branch.caller, branch.buffers, branch.graphs = ThisThread(name, self.driver), [], []
        branch.begin_step(self.random.random(), f"{self._suffix}.{name}")
        return branch

    def _prepare(self, stream):
        if self.context is not None:
            marshal(self.context)
        if not self.is_capturing:
            self.interrupt(CHANCE_OF_SLEEP)
        if self._busy and self._busy[:2] != (self.caller, self.context):
            self.settle()
        self._make_current(self.caller, self.context)
        if self._busy and stream not in (None, self._busy[2]):
            event = self._make(self.caller, "cuEventCreate", 2)
            if event is not None:
                self._quietly(self.caller, "cuEventRecord", event, self._busy[2])
                self._quietly(self.caller, "cuStreamWaitEvent", stream, event, 0)
                self._quietly(self.caller, "cuEventDestroy_v2", event)

    def _make_current(self, caller, context):
        if caller.context is not context:
            self._quietly(caller, "cuCtxSetCurrent", context.value)
            caller.context = context

    def _quietly(self, caller, function, *values):
        """For the calls that keep the order. They are in the trace only if they fail."""
        if status := caller.call(function, values):
            self.write(f"{caller.name} {function}(for order) -> {status}")
        return status == 0

    def _make(self, caller, function, *values):
        result = Block(bytes(8))
        is_made = self._quietly(caller, function, result, *values)
        return int.from_bytes(result.data, "little") if is_made else None
