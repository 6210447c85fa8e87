"""Distributions over the states of a circuit. Every query is written once, in `CircuitDistribution`."""
