"""Network plumbing that lines and models share. It knows nothing of calls."""
