"""The random walk on `vmm.torch`, with adoption, views and options that change.

Whether a tensor can be moved depends on the order of PyTorch's allocations, which the model does
not know. So it looks where each tensor is, and checks that every move was allowed.
"""

from support import torch
from tensors import tag_of
from walk import Walk, step
from walk_front_ends import VmmTorchWithChangingOptions
from walk_model import Owner, Place, View
from walk_support import recorded_warnings

MAX_VIEWS, MAX_MODULES = 8, 4


class AdoptingWalk(Walk):
    def __init__(self, seed):
        super().__init__(VmmTorchWithChangingOptions(), seed)
        self.owners, self.views = [], []
        self.addresses = {}
        """By the number of the tensor."""

    # The model.

    def after_step(self):
        self.forget_freed()
        self.follow_moves()
        super().after_step()

    def note_pause(self, tags):
        self.follow_moves()
        super().note_pause(tags)

    def forget_freed(self):
        self.views = [view for view in self.views if view.tensor in self.tensors]
        for owner in self.owners:
            for tensor in [t for t in owner.tensors if t not in self.tensors]:
                owner.tensors.remove(tensor)
                if owner.item is not tensor.data:
                    delattr(owner.item, f"tensor_{tensor.number}")
        self.owners = [owner for owner in self.owners if owner.tensors]

    def owner_of(self, tensor):
        return next((owner for owner in self.owners if tensor in owner.tensors), None)

    def modules(self):
        return [owner for owner in self.owners if isinstance(owner.item, torch.nn.Module)]

    def has_alias(self, tensor):
        return any(view.tensor is tensor and view.is_dlpack for view in self.views)

    def follow_moves(self, adopted=None):
        """Apart from `adopt` itself, a call may move only a tensor that is in no tag."""
        addresses = {tensor.number: tensor.data.data_ptr() for tensor in self.tensors}
        for tensor in self.tensors:
            address, tag = addresses[tensor.number], tag_of(tensor.data)
            if (self.addresses.get(tensor.number, address), tensor.place.tag) == (address, tag):
                continue
            owner = self.owner_of(tensor)
            assert owner is not None, f"{tensor} has moved to {tag}, but has no owner"
            assert owner.place is not None, f"{tensor} has moved to {tag}, but was not adopted"
            assert owner is adopted or tensor.place.tag is None, f"{tensor} has left its tag"
            assert tag in (owner.place.tag, None), f"{tensor} has moved to {tag}"
            assert not self.has_alias(tensor), f"{tensor} has moved from under its alias"
            for graph in self.graphs:
                assert tensor not in graph.tensors or tensor.number not in self.addresses, (
                    f"{tensor} has moved from under {graph}"
                )
            self.say(f"{tensor} is now in {tag}")
            tensor.place = owner.place if tag else Place()
            tensor.allocation_stream = None
        self.addresses = addresses

    def extras_for_capture(self):
        # The start of a capture moves what an earlier graph has held back, which is in time for it.
        for tensor in self.unused_tensors():
            if tensor.place.tag is None:
                self.addresses.pop(tensor.number, None)
        return super().extras_for_capture()

    # Adoption.

    def any_unowned(self, tensors):
        return self.any_of([tensor for tensor in tensors if self.owner_of(tensor) is None])

    def attach(self, owner, tensor):
        name = f"tensor_{tensor.number}"
        if self.random.random() < 0.5:
            owner.item.register_buffer(name, tensor.data)
        else:
            setattr(owner.item, name, tensor.data)
        owner.tensors.append(tensor)

    def any_owner(self, tensors):
        """That of one of the tensors. If it has none, it gets one."""
        tensor = self.any_of(tensors)
        if tensor is None or self.owner_of(tensor):
            return tensor and self.owner_of(tensor)
        if len(self.modules()) == MAX_MODULES or self.random.random() < 0.5:
            self.owners.append(Owner(tensor.data, [tensor]))
        else:
            self.owners.append(Owner(torch.nn.Module(), []))
            for _ in range(3):
                if tensor:
                    self.attach(self.owners[-1], tensor)
                tensor = self.any_unowned(self.awake_tensors())
        return self.owners[-1]

    def planned_adoption(self):
        owner, place = self.any_owner(self.awake_tensors()), self.any_awake_place()
        if None in (owner, place) or not self.is_awake(*(t.place for t in owner.tensors)):
            return None
        return owner, place

    def call_adopt(self, owner, place):
        """Returns the warnings. The owner belongs to the tag even if memory runs out."""
        self.say(f"adopt {owner} into {place}")
        owner.place = place
        for tensor in owner.tensors:
            if tensor.place.tag == place.tag:
                tensor.place = place
        with recorded_warnings() as said:
            self.front_end.adopt(owner.item, *place)
        return said

    def check_adopted(self, owner, said):
        self.follow_moves(owner)
        left = [tensor for tensor in owner.tensors if tensor.place.tag != owner.place.tag]
        reasons = ["in the pool of a graph, or in a MemPool"]
        reasons += ["a graph that is still alive"] * bool(self.graphs)
        reasons += ["a user of DLPack"] * any(map(self.has_alias, left))
        is_explained = any(reason in text for reason in reasons for text in said)
        assert is_explained == bool(left), f"{len(left)} tensors stay, with the warnings {said}"
        for tensor in owner.tensors:
            tensor.check_bytes()

    @step(8)
    def adopt(self):
        plan = self.planned_adoption()
        if plan is None:
            return False
        self.check_adopted(plan[0], self.call_adopt(*plan))
        return True

    @step(4)
    def attach_later(self):
        owner, tensor = self.any_of(self.modules()), self.any_unowned(self.tensors)
        if None in (owner, tensor):
            return False
        self.say(f"attach {tensor} to {owner}")
        self.attach(owner, tensor)
        return True

    @step(3)
    def end_all_graphs(self):
        """While a graph lives, no older tensor is moved."""
        if not self.graphs or self.random.random() < 0.7:
            return False
        self.say("drop all graphs")
        self.graphs.clear()
        return True

    @step(2)
    def change_options(self):
        front_end = self.front_end
        front_end.discards_as = self.any_of(["discard", "zero", "poison"])
        front_end.omits_default = self.random.random() < 0.5
        front_end.other_options = self.any_of([{}, {"retain": True}, {"retain": False}])
        self.say(
            f"from now on {front_end.other_options}, and contents={front_end.discards_as} or "
            + ("none" if front_end.omits_default else "keep")
        )

    # Views.

    def awake_views(self):
        awake = self.awake_tensors()
        return [view for view in self.views if view.tensor in awake]

    @step(5)
    def take_view(self):
        tensor = self.any_of(self.awake_tensors())
        if tensor is None:
            return False
        start, is_dlpack = self.random.randrange(len(tensor.data)), self.random.random() < 0.4
        data = tensor.use()[start:]
        view = View(tensor, start, torch.from_dlpack(data) if is_dlpack else data, is_dlpack)
        self.say(f"take {view}, from {start}")
        self.views = [*self.views[1 - MAX_VIEWS :], view]
        return True

    def read_through(self, view):
        self.say(f"read {view}")
        view.tensor.last_stream.synchronize()
        view.tensor.compare(view.data.cpu().numpy(), view.start)

    def write_through(self, view, value):
        self.say(f"write to {view}")
        view.tensor.last_stream.synchronize()
        view.data.copy_(torch.full(view.data.shape, value, dtype=torch.uint8))
        if view.tensor.expected is not None:
            view.tensor.expected[view.start :] = value

    @step(5)
    def use_view(self):
        view = self.any_of(self.awake_views())
        if view is None:
            return False
        if self.random.random() < 0.5:
            self.write_through(view, self.any_value())
        else:
            self.read_through(view)
        return True

    def bytes_left_after_freeing_all(self):
        self.owners.clear()
        self.views.clear()
        return super().bytes_left_after_freeing_all()
