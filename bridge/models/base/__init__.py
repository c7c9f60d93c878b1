"""What every adapter builds on: the common settings, the socket's life and shared bookkeeping."""
