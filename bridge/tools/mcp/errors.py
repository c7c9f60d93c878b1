"""Failures after which a side effect is known not to have begun."""


class NotRun(Exception):
    """The server certainly did not act on the request."""


class SessionForgotten(NotRun):
    """It has been restarted, and would take the request in a new session."""
