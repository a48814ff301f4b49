"""Diagrams through graphviz, plots through matplotlib, and the report page."""
