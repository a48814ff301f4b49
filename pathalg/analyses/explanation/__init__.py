"""Explanations, in the order of the work.

`survey` adds up the paths through each node. `groups` gathers like nodes, and `choice` keeps the groups that matter by
their `patches`. `routes` adds up the paths through each set of groups, by the sweeps in `meeting`. `words`, `looks` and
`mixtures` describe them by measurement. `account` has the public function, which puts these together as a `result` with
a `verdict`. `summary` and `printing` write that out, `figure` draws it, and `matching` sets two side by side.
"""
