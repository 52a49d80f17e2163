import os
import sys
from pathlib import Path

sys.path[0] = str(Path(__file__).parent.parent)

import stand_in  # noqa: E402

if not sys.argv[1:] or not stand_in.is_possible():
    sys.exit("Usage: python tests/stand_in COMMAND [ARGS], with a CUDA 13 build of torch.")
os.execvpe(sys.argv[1], sys.argv[1:], os.environ | stand_in.variables())
