"""Backboard Realtime, a relay in front of other providers' models that stores conversations."""
