"""Telnyx: TeXML applications. Call Control applications are not supported."""
