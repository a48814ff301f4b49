"""Path patching. `patch` has the public function, and `results` what it gives. `each` lists the sets of a sweep, and
`experiments` runs them, for this analysis and for every other that checks itself by patching."""
