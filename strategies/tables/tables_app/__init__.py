"""A Flower app that fits one model to the tables that the nodes hold."""
