"""Testing a claim by patching. `verify` has the public function, and `result` what it gives. `claim` says what every
kind of claim provides, and `components` and `sets` hold the kinds."""
