"""Sampling a job or checking the machine, and what that means."""
