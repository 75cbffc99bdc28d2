"""A model whose layers copy their weights out, which shows the bytes even on the stand-in."""

import copy

from support import torch

import vmm.torch

LAYERS = 8
SHAPE = (256, 256)
WEIGHT_BYTES = 256 << 10
LAYER_BYTES = 2 << 20
"""A layer takes whole pages."""


class CopyWeight(torch.autograd.Function):
    """Copies the weight into `seen[0]` in the forward pass, and `seen[1]` in the backward pass."""

    @staticmethod
    def forward(context, x, weight, layer):
        context.save_for_backward(weight)
        context.layer = layer
        layer.seen[0].copy_(weight)
        return x.clone()

    @staticmethod
    def backward(context, gradient):
        context.layer.seen[1].copy_(context.saved_tensors[0].detach())
        return gradient, None, None


class Layer(torch.nn.Module):
    def __init__(self, shape=SHAPE):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.rand(shape), requires_grad=False)
        self.bias = torch.nn.Parameter(torch.rand(16), requires_grad=False)
        self.seen = None
        self.action = None
        """Is called with the layer, in the middle of its call."""

    def forward(self, x):
        if self.action is not None:
            self.action(self)
        return CopyWeight.apply(x, self.weight, self)


class Model(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding = torch.nn.Embedding(128, 128)
        self.layers = torch.nn.ModuleList(Layer() for _ in range(LAYERS))

    def forward(self, x, order=range(LAYERS)):
        for index in order:
            x = self.layers[index](x)
        return x


class Outputs:
    """Where a layer copies to. It hides them from `adopt`, so they count in no budget."""

    def __init__(self):
        tensors = [torch.zeros(SHAPE).cuda() for _ in range(2)]
        self.get = lambda index: tensors[index]

    def __getitem__(self, index):
        return self.get(index)


class Streamed:
    """A model with the least budget, and a copy of it on the CPU."""

    def __init__(self, model=None, *, wanted=None, **options):
        self.model = Model() if model is None else model
        self.wanted = copy.deepcopy(self.model).cpu() if wanted is None else wanted
        self.weights = stream_with_least_budget(self.model, **options)
        self.layers = self.model.layers
        self.x = torch.ones(4).cuda()
        for layer in self.layers:
            layer.seen = Outputs()

    def has_seen(self, order=range(LAYERS), *, in_backward_pass=False):
        """Whether each of these layers has copied its own weight since this was last asked."""
        torch.cuda.synchronize()
        outputs = {index: self.layers[index].seen[in_backward_pass] for index in order}
        are_right = [out.cpu().equal(self.wanted.layers[i].weight) for i, out in outputs.items()]
        for out in outputs.values():
            out.copy_(torch.zeros(SHAPE))
        torch.cuda.synchronize()
        return all(are_right)

    def runs(self, order=range(LAYERS)):
        self.model(self.x, order)
        return self.has_seen(order)


def stream_with_least_budget(model, **options):
    weights = vmm.torch.stream_weights(model, "1GiB", **options)
    weights.set_budget(weights.stats().least_device_bytes)
    assert sum(place != "resident" for place in weights.places().values()) >= 2
    return weights
