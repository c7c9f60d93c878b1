"""callbridge puts a realtime speech model on a phone number."""

import os
import warnings

# Our matrices are tiny: BLAS worker threads would only spin. This must precede NumPy's import.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
# From Python 3.13 on, audioop-lts provides the module.
warnings.filterwarnings("ignore", "'audioop' is deprecated", DeprecationWarning)
