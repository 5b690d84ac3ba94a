"""The arithmetic of secure aggregation (Bonawitz et al. 2017), which sites and the server share."""
