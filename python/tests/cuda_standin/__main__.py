"""`python -m cuda_standin COMMAND...` runs a command on the stand-in."""

import os
import subprocess
import sys
import tempfile

from . import build

with tempfile.TemporaryDirectory() as folder:
    sys.exit(subprocess.call(sys.argv[1:], env={**os.environ, **build(folder)}))
