"""The paper's methods, on any loaded model. Matrices here act on rows, as in TransformerLens: x @ W."""
