"""`tprank plan`: measure the hosts, and predict how fast each layout would serve a model."""
