"""The random walk on `vmm.torch`, with the mistakes that users make.

Each must give the model's bytes, or the one error that says what is wrong and changes nothing.
"""

import contextlib
import operator
import os
import threading
import time

import numpy
from support import MIB, torch
from walk import TAGS, step
from walk_adoption import AdoptingWalk
from walk_model import Tensor
from walk_support import ballast, recorded_warnings, refused, refused_as, write_safetensors

import vmm.torch

MAX_FILES = 3


class MistakenWalk(AdoptingWalk):
    def __init__(self, seed, folders, *, may_fill_device):
        self.quota, self.delays_next_wake = vmm.Quota(), threading.Event()
        self.arena = vmm.torch.arena(quota=self.quota, tracer=(self.delay_wake, lambda: None))
        super().__init__(seed)
        self.folders, self.files = folders, []
        self.may_fill_device = may_fill_device
        self.waking = set()

    def any_write(self, data):
        """A function that writes to `data` through PyTorch."""
        value = self.any_value()
        return self.any_of(
            [
                lambda: data.fill_(value),
                lambda: data[len(data) // 2 :].zero_(),
                lambda: data.copy_(torch.full(data.shape, value, dtype=torch.uint8)),
                lambda: operator.setitem(data, slice(0, 1), value),
                lambda: operator.iadd(data, value),
                lambda: torch.add(data, value, out=data),
            ]
        )

    def any_tensor_or_view(self, tags):
        """It returns the tag too."""
        choices = [(tensor, tensor.place.tag) for tensor in self.tensors]
        choices += [(view, view.tensor.place.tag) for view in self.views] * 3
        return self.any_of([each for each in choices if each[1] in tags]) or (None, None)

    # Paused tags.

    @step(8)
    def use_while_paused(self):
        used, tag = self.any_tensor_or_view(self.paused)
        if used is None:
            return False
        use = self.any_of([used.data.cpu, self.any_write(used.data)])
        self.say(f"be refused the use of {used}")
        with refused_as("paused", [tag]):
            use()
        return True

    @step(5)
    def replay_while_paused(self):
        graph = self.any_of([graph for graph in self.graphs if graph not in self.awake_graphs()])
        if graph is None:
            return False
        self.say(f"be refused a replay of {graph}")
        with refused_as("paused", self.paused.intersection(t.place.tag for t in graph.tensors)):
            graph.cuda_graph.replay()
        return True

    @step(2)
    def adopt_while_paused(self):
        # A pause does nothing to a tag that has no memory.
        paused = self.paused.intersection(tensor.place.tag for tensor in self.tensors)
        owner, place = self.any_owner(self.tensors), self.any_place(TAGS)
        tags = owner and {place.tag, *(tensor.place.tag for tensor in owner.tensors)}
        if owner is None or not tags & paused:
            return False
        self.say(f"be refused the adoption of {owner} into {place}")
        with refused_as("paused", tags & self.paused):
            self.front_end.adopt(owner.item, *place)
        return True

    @step(2)
    def misspell(self):
        right, api = self.any_of(TAGS), vmm.torch
        wrong = self.any_of([right[:-1], right.title(), f"{right} "])
        calls = {
            "pause": lambda: api.pause([right, wrong]),
            "release": lambda: api.release([right, wrong], 1),
            "resume": lambda: api.resume([right, wrong]),
            "resume_async": lambda: api.resume_async([right, wrong]),
            "swap out": lambda: api.swap(wrong, right),
            "swap in": lambda: api.swap(right, wrong),
            "prepare": lambda: api.prepare(wrong),
            "freeze": lambda: api.freeze(wrong),
        }
        name = self.any_of(list(calls))
        self.say(f"be refused {name} of {wrong!r}")
        with refused(vmm.InvalidArgument, f'"{wrong}"'):
            calls[name]()

    # Wakes.

    def delay_wake(self, name):
        """So that uses come before the bytes. No check depends on whether they do."""
        if (
            self.delays_next_wake.is_set()
            and threading.current_thread() is not threading.main_thread()
        ):
            self.delays_next_wake.clear()
            time.sleep(0.02)

    def awake_tensors(self, min_size=0):
        awake = super().awake_tensors(min_size)
        return [tensor for tensor in awake if tensor.place.tag in self.waking] or awake

    def any_place(self, tags):
        """A tag cannot begin to discard before its wake has ended."""
        place = super().any_place(tags)
        return place._replace(kept=True) if place and place.tag in self.waking else place

    def use_view_during_wake(self):
        """A view that vmm has not seen cannot wait."""
        try:
            self.use_view()
        except vmm.InvalidState as error:
            if not any(f'tag "{tag}" is being resumed' in str(error) for tag in self.waking):
                raise

    @step(6)
    def use_during_wake(self):
        if not self.paused:
            return False
        tags = self.tags_to_resume()
        self.say(f"start to resume {tags or 'all'}")
        self.delays_next_wake.set()
        transfer = vmm.torch.resume_async(tags)
        self.waking = self.paused.intersection(tags or self.tags)
        self.paused -= self.waking
        uses = [self.read, self.write, self.replay, self.use_view_during_wake, self.damage_file]
        for use in self.random.choices(uses, k=self.random.randint(0, 4)):
            use()
        if self.random.random() < 0.5:
            self.any_of([self.allocate_in_region, self.capture_in_tag, self.adopt, self.pause])()
        self.say("wait for the resume")
        transfer.wait()
        self.delays_next_wake.clear()
        for tensor in self.awake_tensors():
            tensor.check_bytes()
        self.waking = set()
        return True

    # Frozen tags.

    @step(2)
    def write_while_frozen(self):
        _, tag = self.any_tensor_or_view(set(TAGS) - self.paused)
        if tag is None:
            return False
        self.say(f"freeze {tag}")
        with vmm.torch.region(tag, contents="keep"):  # No other tag can be frozen.
            vmm.torch.freeze(tag)
        for _ in range(3):
            if self.random.random() < 0.2:
                self.say(f"pause and resume {tag}")
                vmm.torch.pause(tag)
                self.note_pause([tag])
                self.damage_file()
                vmm.torch.resume(tag)
                self.note_resume([tag])
            used, _ = self.any_tensor_or_view([tag])
            self.say(f"be refused a write to {used}")
            with refused_as("frozen", [tag]):
                self.any_write(used.data)()
            getattr(used, "tensor", used).check_bytes()
        self.arena.unfreeze(tag)
        return True

    # Files.

    @step(3)
    def load_file(self):
        place = self.any_awake_place()
        if not self.has_room_in(place) or len(self.files) == MAX_FILES:
            return False
        generator = numpy.random.default_rng(self.random.getrandbits(32))
        sizes = {next(self.numbers): min(self.any_size(), 3 * MIB) for _ in range(2)}
        arrays = {str(n): generator.integers(256, size=s, dtype="uint8") for n, s in sizes.items()}
        path = self.any_of(self.folders) / f"{min(sizes)}.safetensors"
        self.say(f"load tensors of the sizes {sizes} from {path} into {place}")
        write_safetensors(path, arrays)
        loaded = vmm.torch.load_file(path, place.tag, **self.front_end.options_for(*place))
        self.tensors += [Tensor(int(name), loaded[name], place, arrays[name]) for name in arrays]
        self.files.append(path)
        return True

    @step(3)
    def damage_file(self):
        path = self.any_of(self.files)
        if path is None:
            return False
        action = self.any_of(["overwrite", "truncate", "replace", "delete"])
        self.say(f"{action} {path}")
        size = path.stat().st_size
        if action == "overwrite":
            with path.open("r+b") as file:
                file.write(bytes(size))
        elif action == "truncate":
            os.truncate(path, size // 2)
        elif action == "replace":
            path.with_suffix(".new").write_bytes(bytes(size))
            path.with_suffix(".new").replace(path)
        else:
            path.unlink()
            self.files.remove(path)
        return True

    # A full device.

    @contextlib.contextmanager
    def shortage(self):
        spare = self.any_of([0, 2, 8, 24]) * MIB
        if self.random.random() < 0.7 and self.may_fill_device:
            self.say(f"with {spare} bytes free on the device:")
            with ballast(spare):
                yield
        else:
            self.say(f"with {spare} bytes left of the quota:")
            self.quota.set_limit(self.quota.used() + spare)
            yield
            self.quota.set_limit(vmm.UNLIMITED)

    def bring_back_from_host(self):
        """A move that has run out of memory may have left tensors there, until the next resume."""
        vmm.torch.resume([])

    @contextlib.contextmanager
    def shortage_in_pause(self):
        """There may be no room to take in the tensors that an owner has got later."""
        with self.shortage(), recorded_warnings() as said:
            yield
        assert all(text.startswith("some tensors stay on the GPU") for text in said), said
        if any("held in host memory" in text for text in said):
            self.bring_back_from_host()

    @step(2)
    def pause_on_full_device(self):
        tags = self.tags_to_pause()
        with self.shortage_in_pause():
            self.say(f"pause {tags or 'all'}")
            vmm.torch.pause(tags)
        self.note_pause(tags)

    @step(3)
    def resume_on_full_device(self):
        if not self.paused:
            return False
        tags = self.tags_to_resume()
        with self.shortage():
            self.say(f"resume {tags or 'all'}")
            try:
                vmm.torch.resume(tags)
            except vmm.torch.OutOfMemory:
                self.say("it is refused, and they stay paused")
                return True
        self.note_resume(tags)
        return True

    @step(2)
    def swap_on_full_device(self):
        out, in_ = self.any_awake_place(), self.any_place(self.paused)
        if None in (out, in_):
            return False
        with self.shortage_in_pause():
            self.say(f"swap {out.tag} for {in_.tag}")
            try:
                vmm.torch.swap(out.tag, in_.tag)
                resumed = True
            except vmm.torch.OutOfMemory:
                self.say("it is refused")
                resumed = False
        if resumed or self.arena.is_paused(out.tag):  # It may have begun to make room.
            self.note_pause([out.tag])
        if resumed:
            self.note_resume([in_.tag])
        return True

    @step(3)
    def adopt_on_full_device(self):
        plan = self.planned_adoption()
        if plan is None:
            return False
        owner, said, failure = plan[0], [], None
        with self.shortage():
            try:
                said = self.call_adopt(*plan)
            except vmm.torch.OutOfMemory as error:
                failure = str(error)
        if failure is None:
            self.check_adopted(owner, said)
            return True
        self.say(f"it is refused: {failure}")
        if "held in host memory" in failure:
            self.bring_back_from_host()
        self.follow_moves(owner)
        for tensor in owner.tensors:
            tensor.check_bytes()
        return True
