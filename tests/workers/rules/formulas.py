"""The presets that come from a text and not from a library, as that text writes them.

Each function is a generator that is sent (t, factor on the rate, gradient) and yields how far θ falls.
"""

import numpy as np


def sgd(momentum=0.9, nesterov=False, lr=1e-3):
    v = position = look_ahead = step = 0
    while True:
        _, factor, g = yield step
        v = momentum * v + lr * factor * g
        position = position - v
        # Nesterov's method takes its next gradient at θ − γ·v, so that is the point to return.
        point = position - momentum * v if nesterov else position
        step, look_ahead = look_ahead - point, point


def adagrad(lr=0.01, eps=1e-8, initial_accumulator_value=0):
    total, step = initial_accumulator_value, 0
    while True:
        _, factor, g = yield step
        total = total + g**2
        step = lr * factor / np.sqrt(total + eps) * g


def adadelta(rho=0.9, eps=1e-6):
    mean_g = mean_delta = step = 0
    while True:
        _, factor, g = yield step
        mean_g = rho * mean_g + (1 - rho) * g**2
        delta = np.sqrt(mean_delta + eps) / np.sqrt(mean_g + eps) * g
        mean_delta = rho * mean_delta + (1 - rho) * delta**2
        step = factor * delta


def rmsprop(lr=1e-3, eps=1e-8):
    mean = step = 0
    while True:
        _, factor, g = yield step
        mean = 0.9 * mean + 0.1 * g**2
        step = lr * factor / np.sqrt(mean + eps) * g


def adam_family(name, betas=(0.9, 0.999), eps=1e-8):
    b1, b2 = betas
    m = v = peak = u = step = 0
    while True:
        t, factor, g = yield step
        m, v = b1 * m + (1 - b1) * g, b2 * v + (1 - b2) * g**2
        peak, u = np.maximum(peak, v), np.maximum(b2 * u, abs(g))
        m_hat, v_hat = m / (1 - b1**t), v / (1 - b2**t)
        step = (
            factor
            * {
                "adam": 1e-3 * m_hat / (np.sqrt(v_hat) + eps),
                "amsgrad": 1e-3 * m / (np.sqrt(peak) + eps),
                "adamax": 2e-3 * m_hat / u,
                "nadam": 1e-3 * (b1 * m_hat + (1 - b1) * g / (1 - b1**t)) / (np.sqrt(v_hat) + eps),
            }[name]
        )


def ademamix(betas=(0.9, 0.999, 0.9999), alpha=2, alpha_warmup=1, beta3_warmup=1, eps=1e-8):
    """Its authors publish no package. The warm-up of β3 is in the closed form of their paper."""
    b1, b2, b3 = betas
    m1 = m2 = v = step = 0
    while True:
        t, factor, g = yield step
        share = min(1, t / beta3_warmup)
        b3_t = np.exp(np.log(b1) * np.log(b3) / ((1 - share) * np.log(b3) + share * np.log(b1)))
        m1, m2, v = b1 * m1 + (1 - b1) * g, b3_t * m2 + (1 - b3_t) * g, b2 * v + (1 - b2) * g**2
        mix = m1 / (1 - b1**t) + min(t * alpha / alpha_warmup, alpha) * m2
        step = 1e-3 * factor * mix / (np.sqrt(v / (1 - b2**t)) + eps)


def fedavgm(momentum, lr=1):
    u = step = 0
    while True:
        _, factor, g = yield step
        u = momentum * u + g
        step = lr * factor * u


def fedopt(name, flower, betas=(0.9, 0.99), eps=1e-3):
    """Algorithm 2 of Reddi et al. 2021, in terms of the clients' mean delta."""
    b1, b2 = (0, None) if name == "fedadagrad" else betas
    m, v, step = 0, 0 if flower else eps**2, 0
    while True:
        r, factor, g = yield step
        delta, eta = -g, factor * (0.01 if name == "fedyogi" else 0.1)
        m = b1 * m + (1 - b1) * delta
        if name == "fedadagrad":
            v = v + delta**2
        elif name == "fedyogi":
            v = v - (1 - b2) * delta**2 * np.sign(v - delta**2)
        else:
            v = b2 * v + (1 - b2) * delta**2
            eta *= np.sqrt(1 - b2 ** (r + 1)) / (1 - b1 ** (r + 1)) if flower else 1
        step = -eta * m / (np.sqrt(v) + eps)


def _formula(row):
    if row.name == "ademamix":
        return ademamix(**row.options)
    if row.name == "adaptive_revision":  # with no delay
        return adagrad(**{"lr": 0.1, "eps": 0, "initial_accumulator_value": 1} | row.options)
    if row.name in ("fedavg", "fedavgm"):
        return fedavgm(**{"momentum": 0.9 * ((row.name, row.preset) == ("fedavgm", "paper"))} | row.options)
    if row.name.startswith("fed"):
        return fedopt(row.name, row.preset == "flower", **row.options)
    if simple := {"sgd": sgd, "adagrad": adagrad, "adadelta": adadelta, "rmsprop": rmsprop}.get(row.name):
        return simple(**row.options)
    return adam_family(row.name, **row.options)


def by_formula(row, parameters, gradients, factors):
    formulas = [_formula(row) for _ in parameters]
    for formula in formulas:
        next(formula)
    for t, (step, factor) in enumerate(zip(gradients, factors, strict=True), 1):
        parameters = [p - f.send((t, factor, g)) for p, f, g in zip(parameters, formulas, step, strict=True)]
        yield parameters
