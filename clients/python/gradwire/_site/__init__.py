"""A site's part in a federated session, which `Session.rounds` runs."""
