"""Sites' scores for a version of the model."""

from gradwire.errors import Invalid
from gradwire_workers.commands import checks, requests, versions
from gradwire_workers.commands.decision import Decision, Request
from gradwire_workers.commands.federated import identity, limits
from gradwire_workers.federation.scores import Score, Scores
from gradwire_workers.session.state import Session


def decide(session: Session, request: Request[requests.Evaluation]) -> Decision:
    fields = request.fields
    federation = session.federation()
    checks.require_same(session, fields.session_id)
    client = identity.required(request)
    version = versions.number(session, fields.version, request.now)
    if not session.tensors:
        raise Invalid("the session has no parameters yet, and so no version to evaluate")
    if not fields.metrics:
        raise Invalid('metrics holds no number; an evaluation is as in {"metrics": {"accuracy": 0.9}}')
    if federation.privacy or federation.secure:  # They describe the site's data, with no noise or mask.
        return Decision(session, outcome={"ignored": ["metrics"]})
    score = Score(client, limits.weight_of(session, request), fields.metrics)
    return Decision(session, scores=Scores(version, "evaluation", request.now, [score]))
