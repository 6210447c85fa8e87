"""Constraints: the rule language, the builders and diagnosis. Importing it does not import torch."""
