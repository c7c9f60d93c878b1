"""Twilio and SignalWire, and the markup that Telnyx shares with them."""
