"""`callbridge test`: the cases that a user writes, a call for each, and the verdicts."""
