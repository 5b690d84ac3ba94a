"""Every rule and preset, with the options to try. The parity, equal-bits and CUDA tests all read this."""

from dataclasses import dataclass


@dataclass
class Row:
    name: str
    preset: str
    options: dict
    source: str  # the library's name for the rule
    theirs: dict | None  # the library's options, where respelling ours does not give them

    @property
    def settings(self):
        return {"name": self.name, "preset": self.preset, **self.options}

    @property
    def shapes(self):
        if self.name == "soap":  # In any other shape, some of the first eigenvectors would be arbitrary.
            return [(6, 5), (4, 4), (3, 2, 4), (2,)]
        return [(6, 5), (4, 7)] if self.name == "muon" else [(6, 5), (4, 7), (7, 2, 5), (9,), ()]

    def __str__(self):
        return "-".join([self.name, self.preset, *self.options])


def rows(name, presets, *options, source=None, theirs=None):
    return [Row(name, preset, some, source or name, theirs) for preset in presets.split() for some in options]


ALL = "torch optax keras ruder"
DECAY = {"weight_decay": 0.1}
TORCH = DECAY | {"maximize": True}
DECOUPLED = DECAY | {"decoupled_weight_decay": True}
BETAS = {"betas": (0.8, 0.9)}
MOMENTS = BETAS | {"eps": 1e-5}
MOMENTUM = {"momentum": 0.8}
NESTEROV = {"nesterov": True}
START = {"initial_accumulator_value": 0.01}
PENALTIES = {"l1": 0.01, "l2": 0.1, "l2_shrinkage": 0.2, "beta": 0.3}
CAUTIOUS = {"cautious": True}
THREE_BETAS = {"betas": (0.8, 0.9, 0.95), "alpha": 3, "eps": 1e-5}
AVERAGING = {"warmup_steps": 4, "weight_lr_power": 1.5}
OFTEN = {"precondition_frequency": 3}
SMALL_FACTORS = {"lr": 0.01, "min_dim_size_to_factor": 5}

TABLE = [
    *rows("sgd", ALL, {}, MOMENTUM, MOMENTUM | NESTEROV),
    *rows("sgd", "torch", MOMENTUM | TORCH | {"dampening": 0.3}),
    *rows("sgd", "keras", DECAY),
    *rows("adagrad", ALL, {}, START),
    *rows("adagrad", "torch", TORCH | {"lr_decay": 0.1, "eps": 1e-4}),
    *rows("adaptive_revision", "paper", {}, START),
    *rows("adadelta", ALL, {}),
    *rows("adadelta", "torch optax keras", DECAY | {"rho": 0.7, "eps": 1e-3}),
    *rows("rmsprop", ALL, {}),
    *rows("rmsprop", "torch optax keras", MOMENTUM | {"alpha": 0.7}, {"centered": True, "eps": 1e-5}),
    *rows("rmsprop", "torch", MOMENTUM | TORCH | {"centered": True}),
    *rows("rmsprop", "optax", MOMENTUM | NESTEROV | START | {"centered": True, "bias_correction": True}),
    *rows("rmsprop", "optax", {"eps_mode": "outside"}, theirs={"eps_in_sqrt": False}),
    *rows("adam", ALL, {}, MOMENTS),
    *rows("adam", "torch", TORCH, DECOUPLED, {"amsgrad": True}),
    *rows("adam", "optax", NESTEROV | {"eps_root": 1e-9}),
    *rows("adam", "keras", DECAY),
    *rows("amsgrad", "torch keras", {}, source="adam", theirs={"amsgrad": True}),
    *rows("amsgrad", "optax ruder", {}, MOMENTS),
    *rows("adamw", "torch optax keras", {}, MOMENTS | DECAY),
    *rows("adamw", "torch keras", BETAS | {"amsgrad": True}),
    *rows("sparseadam", "torch", {}, MOMENTS | {"maximize": True}),
    *rows("adamax", ALL, {}, BETAS),
    *rows("adamax", "torch", TORCH | MOMENTS),
    *rows("adamaxw", "optax", {}),
    *rows("nadam", ALL, {}, MOMENTS),
    *rows("nadam", "torch", TORCH | {"momentum_decay": 0.1}, DECOUPLED),
    *rows("nadamw", "optax", {}),
    *rows("radam", "torch optax", {}, MOMENTS),
    *rows("radam", "torch", TORCH, DECOUPLED),
    *rows("radam", "optax", NESTEROV | {"threshold": 7.5, "eps_root": 1e-9}),
    *rows("asgd", "torch", {}, TORCH | {"lambd": 0.1, "alpha": 0.5, "t0": 3}),
    *rows("rprop", "torch", {}, {"etas": (0.3, 2), "step_sizes": (2e-3, 3e-2), "maximize": True}),
    *rows("lion", "optax keras", {}, BETAS | DECAY),
    *rows("yogi", "optax", {}, MOMENTS),
    *rows("adabelief", "optax", {}, MOMENTS | DECAY | NESTEROV | {"eps_root": 1e-9}),
    *rows("ftrl", "keras", {}, PENALTIES | START | DECAY, {"lr_power": -0.7}),
    *rows("lamb", "optax keras", {}, MOMENTS | DECAY),
    *rows("lars", "optax", {}, DECAY | NESTEROV | {"trust_coefficient": 0.1, "eps": 0.1}, {"momentum": 0}),
    *rows("adafactor", "torch optax keras", {}, DECAY | {"lr": 0.5}),
    *rows("adafactor", "torch", TORCH | {"beta2_decay": -0.5, "eps": (1e-3, 2), "d": 1.1}),
    *rows("adafactor", "optax", SMALL_FACTORS, SMALL_FACTORS | {"factored": False, "d": None}),
    *rows("adafactor", "optax", SMALL_FACTORS | {"step_momentum": 0.8, "scale_parameter": False}),
    *rows("muon", "torch optax keras", {}, MOMENTUM | DECAY | {"nesterov": False, "ns_steps": 3}),
    *rows("muon", "torch", {"adjust_lr_fn": "match_rms_adamw", "ns_coefficients": (1.5, -0.5, 0), "eps": 10}),
    *rows("muon", "torch", {"adjust_lr_fn": "spectral_unclamped"}),
    *rows("muon", "optax", {"adjust_lr_fn": "match_rms_adamw", "rms": 0.3}, theirs={"consistent_rms": 0.3}),
    *rows("muon", "keras", {"adjust_lr_fn": "none"}, theirs={"rms_rate": None}),
    *rows("qhm", "torch_optimizer", {}, MOMENTUM | DECAY | {"nu": 0.4}),
    *rows("qhadam", "torch_optimizer", {}, MOMENTS | DECOUPLED | {"nus": (0.7, 0.8)}),
    *rows("aggmo", "torch_optimizer", {}, BETAS | DECAY),
    *rows("ademamix", "authors optax", {}),
    *rows("ademamix", "authors", THREE_BETAS | {"alpha_warmup": 5, "beta3_warmup": 8}),
    *rows("ademamix", "optax", THREE_BETAS | DECAY | {"eps_root": 1e-9}),
    *rows("adopt", "authors optax", {}, MOMENTS),
    *rows("adopt", "authors", TORCH, DECOUPLED),
    *rows("adopt", "authors", {"clip_power": None}, theirs={"clip_lambda": None}),
    *rows("adopt", "authors", {"clip_power": 0.5}, theirs={"clip_lambda": lambda step: step**0.5}),
    *rows("adopt", "optax", NESTEROV),
    *rows("adopt", "optax", {"clip_power": None}, theirs={"use_clipping": False}),
    *rows("prodigy", "authors optax", {}, MOMENTS | DECAY | {"beta3": 0.7, "d0": 1e-3, "d_coef": 2}),
    *rows("prodigy", "authors optax", {"safeguard_warmup": True}),
    *rows("prodigy", "authors", {"growth_rate": 1.2, "use_bias_correction": True, "d_coef": 5}),
    *rows("prodigy", "authors", DECAY | {"decoupled_weight_decay": False}),
    *rows("schedule_free_sgd", "authors optax", {}, MOMENTUM | DECAY | AVERAGING),
    *rows("schedule_free_adamw", "authors optax", {}, MOMENTS | DECAY | AVERAGING),
    *rows("schedule_free_adamw", "authors", {"r": 0.5}),
    *rows("soap", "authors", {}, OFTEN | MOMENTS | DECAY | {"shampoo_beta": 0.7, "maximize": True}),
    *rows("soap", "authors", OFTEN | {"precondition_1d": True, "max_precond_dim": 5, "correct_bias": False}),
    *rows("soap", "authors", {"normalize_grads": True}),
    *rows("fedavg", "paper flower", {}),
    *rows("fedavgm", "paper flower", {}, MOMENTUM | {"lr": 0.5}),
    *rows("fedadam", "paper flower", {}, MOMENTS),
    *rows("fedyogi", "paper flower", {}, MOMENTS),
    *rows("fedadagrad", "paper flower", {}, {"eps": 0.1}),
]

# No library has these. Their expected steps are those of the same row without `cautious`, masked.
CAUTIOUS_TABLE = [
    *rows("adamw", "torch", CAUTIOUS | DECAY),
    *rows("sgd", "torch", CAUTIOUS | MOMENTUM | NESTEROV | {"maximize": True}),
    *rows("lion", "keras", CAUTIOUS),
    *rows("muon", "torch", CAUTIOUS),
]
