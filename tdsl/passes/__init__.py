"""Functions from graph to graph, and fusion."""
