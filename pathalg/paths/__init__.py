"""Lazy sets of paths: the notation, its automata and the sweep. No torch and no sympy here."""
