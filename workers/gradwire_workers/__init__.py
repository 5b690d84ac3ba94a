"""Workers: the update rules, and the sessions that they keep in Redis. The service uses `fleet`."""
