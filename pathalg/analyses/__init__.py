"""The analyses. Each is one file, or one folder if it is large, with its public function, its result and its plot.

To add one, subclass `RunResult` or `ModelResult` from `result.py`, list its kind in `saved.py`, and list its function
in `pathalg/__init__.py`. It then prints, saves, reopens and draws as the others do.
"""
