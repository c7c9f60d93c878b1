"""Carriers that announce a call with a webhook and then open a stream."""
