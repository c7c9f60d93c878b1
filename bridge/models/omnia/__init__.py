"""Omnia's facade. The deployed agent owns the prompt, the voice, the tools and the turns."""
