"""Trains the voice classifier, and measures barge-in. docs/barge-in-detection.md has the method."""
