"""One file a rule. Every class here that has `names` is offered under them."""
