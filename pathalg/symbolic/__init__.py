"""Paths as sympy terms, in the paper's order: right to left. No torch here."""
