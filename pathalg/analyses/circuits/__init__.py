"""Circuits. `edges` scores every edge, `circuit` chooses some by their scores, and `faithfulness` tests circuits of
growing size. `summary` is a circuit as plain data, which is what prints, draws and saves."""
