"""The entry point of `python -m stratagem.cli`."""

import sys

from stratagem.cli.main import main

sys.exit(main())
