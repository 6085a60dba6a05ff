import sys

from turnout._cli import main

sys.exit(main())
