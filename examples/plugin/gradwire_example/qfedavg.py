from gradwire import Invalid
from gradwire_workers.plugins import NonNegative, Positive, WeightedSum

_TINY = 1e-10  # As in Flower, this keeps a loss of 0 from being raised to a negative power.


class QFedAvg(WeightedSum):
    """Fair averaging: a client with a higher loss F counts for more (Li et al. 2020).

        θ = θ + Σ L·F^q·Δ / Σ (q·F^(q − 1)·L²·‖Δ‖² + L·F^q)          L = 1 / client_lr

    Each client reports its loss at the round's model as a metric. With a q of 0, this is the plain mean.
    """

    q: NonNegative = 0.1
    client_lr: Positive
    metric: str = "train_loss"

    def admit(self, client):
        loss = client.metrics.get(self.metric)
        if loss is None or loss < 0:
            raise Invalid(f"qfedavg needs the metric {self.metric!r}: the client's loss, of 0 or more")

    def factors(self, clients, norms):
        lipschitz = 1 / self.client_lr
        losses = [client.metrics[self.metric] + _TINY for client in clients]
        pulls = [lipschitz * loss**self.q for loss in losses]
        curvature = sum(
            self.q * loss ** (self.q - 1) * (lipschitz * norm) ** 2
            for loss, norm in zip(losses, norms, strict=True)
        )
        return [pull / (curvature + sum(pulls)) for pull in pulls]
