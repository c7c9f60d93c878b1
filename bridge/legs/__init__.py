"""The contracts between a call and its legs. Carriers, providers and tools import only these."""
