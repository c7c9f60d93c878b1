"""Sound as bytes: formats, conversion, clips and speech detection. No I/O but files."""
