"""Deepgram Voice Agent."""
