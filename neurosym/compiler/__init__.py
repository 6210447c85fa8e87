"""From formulas and files to circuits, through PySDD in a child process. No torch."""
