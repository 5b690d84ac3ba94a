import numpy as np
import torch
from matplotlib.image import imread

from examples import race

# The rules whose formula in Ruder's overview is torch's too, at a steady rate.
TORCH = {
    "SGD": torch.optim.SGD,
    "Momentum": lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9),
    "Nesterov": lambda params, lr: torch.optim.SGD(params, lr, momentum=0.9, nesterov=True),
    "Adadelta": lambda params, lr: torch.optim.Adadelta(params, lr, eps=1e-5),
    "Adam": torch.optim.Adam,
}


def test_the_race_draws_the_paths_that_torch_takes(client, tmp_path):
    results = race.main(client, tmp_path / "race.png", most_steps=12)
    assert imread(tmp_path / "race.png").std() > 0

    for course, paths in zip((race.BEALE, race.SADDLE), results, strict=True):
        rates = dict(zip(race.RULES, course.rates, strict=True))
        for label, make in TORCH.items():
            point = torch.tensor(course.start, dtype=torch.float64, requires_grad=True)
            optimizer = make([point], rates[label])
            for _ in range(12):
                optimizer.zero_grad()
                course.height(*point).backward()
                optimizer.step()
            np.testing.assert_allclose(paths[label][-1], point.detach(), rtol=1e-9)
