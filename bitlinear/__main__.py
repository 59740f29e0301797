import sys

from bitlinear.cli import main

sys.exit(main())
