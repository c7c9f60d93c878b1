"""callbridge puts a realtime speech model on a phone number."""

import os

# Our matrices are tiny: BLAS worker threads would only spin. This must precede NumPy's import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
