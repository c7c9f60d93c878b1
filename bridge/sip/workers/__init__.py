"""One SIP port for several workers: signalling passes through the supervisor, and RTP does not."""
