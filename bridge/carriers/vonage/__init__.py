"""Vonage: the Voice API."""
