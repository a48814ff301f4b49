"""Explanations. `groups` chooses a few groups of nodes, `routes` adds up the paths through each set of them, and
`words` and `looks` describe them by measurement. `account` has the public function, which puts these together as a
`result` with a `verdict`. `summary` and `printing` write that out, and `figure` draws it."""
