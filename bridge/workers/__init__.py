"""Several processes as one node: a supervisor, and the workers that carry the calls."""
