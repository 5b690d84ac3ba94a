import numpy as np

from gradwire_workers.plugins import Cautious, Decay, Name, NonNegative, Positive


class Adan(Cautious):
    """Adaptive Nesterov momentum (Xie et al. 2022), as optax computes it.

    d = g − the previous g, or 0 at first
    m, v, n = unbiased running means of g, of d and of (g + (1 − β2)·d)²
    θ = θ − η·(m + (1 − β2)·v) / (√(n + eps_root) + ε)
    """

    names = (Name("adan", "Adaptive Nesterov momentum"),)

    decoupled_weight_decay: bool = True
    betas: tuple[Decay, Decay, Decay] = (0.98, 0.92, 0.99)
    eps: Positive = 1e-8
    eps_root: NonNegative = 1e-8

    def state(self):
        return {"exp_avg": 0.0, "exp_avg_diff": 0.0, "exp_avg_sq": 0.0, "previous": 0.0}

    def scalars(self, t, lr, memory):
        beta1, beta2, beta3 = self.betas
        return {
            "has_previous": float(t > 1),
            "gain1": 1 - beta1,
            "gain2": 1 - beta2,
            "gain3": 1 - beta3,
            "of_m": lr / (1 - beta1**t),
            "of_v": lr * (1 - beta2) / (1 - beta2**t),
            "of_n": 1 / (1 - beta3**t),
            "eps": self.eps,
            "eps_root": self.eps_root,
        }

    def update(self, h, p, g, m, v, n, previous):
        d = h.has_previous * (g - previous)
        ahead = g + h.gain2 * d
        m = m + h.gain1 * (g - m)
        v = v + h.gain2 * (d - v)
        n = n + h.gain3 * (ahead * ahead - n)
        step = (h.of_m * m + h.of_v * v) / (np.sqrt(h.of_n * n + h.eps_root) + h.eps)
        return p - step, m, v, n, g
