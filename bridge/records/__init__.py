"""What is kept of a call, written off the audio path."""
