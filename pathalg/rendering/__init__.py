"""Tools for printing and drawing: tables, charts and diagrams. They know of no analysis."""
