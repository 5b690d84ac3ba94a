"""A local torch optimizer and a remote one, fed the same gradients."""

import torch

from gradwire.torch import remote

SHAPES = ((4, 3), (3,), (2, 5))


def parameters(shapes=SHAPES, dtype=torch.float64, seed=0, device="cpu"):
    generator = torch.Generator().manual_seed(seed)
    return [
        torch.nn.Parameter(torch.randn(shape, generator=generator, dtype=dtype).to(device))
        for shape in shapes
    ]


def held(optimizer):
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def feed(optimizer, seed, skip=()):
    """Gives each parameter a gradient that depends on its value, but for the positions in `skip`."""
    generator = torch.Generator().manual_seed(seed)
    for index, parameter in enumerate(held(optimizer)):
        dtype = torch.complex128 if parameter.is_complex() else torch.float64
        noise = torch.randn(parameter.shape, generator=generator, dtype=dtype).to(parameter)
        gradient = 0.3 * parameter.detach() + noise
        if isinstance(optimizer, torch.optim.SparseAdam):
            gradient[seed % len(gradient)] = 0
            gradient = gradient.to_sparse(1)
        parameter.grad = None if index in skip else gradient


def train(optimizer, seeds, skip=()):
    for seed in seeds:
        feed(optimizer, seed, skip)
        optimizer.step()


class Twins:
    """`make` builds an optimizer from a list of parameters. Iterating gives the local, then the remote."""

    def __init__(self, client, name, make, **options):
        self.local = make(parameters(**options))
        self.remote = remote(make(parameters(**options)), name, client=client)
        self._seed = 0

    def __iter__(self):
        return iter((self.local, self.remote))

    def train(self, steps=1, skip=()):
        for optimizer in self:
            train(optimizer, range(self._seed, self._seed + steps), skip)
        self._seed += steps

    def check(self, tolerance=1e-12):
        assert_follows(self.remote, self.local, tolerance)


def assert_follows(optimizer, expected, tolerance=1e-12):
    torch.testing.assert_close(held(optimizer), held(expected), rtol=0, atol=tolerance)
