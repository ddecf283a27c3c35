"""Remedies that keep the arithmetic, and the choice among them."""
