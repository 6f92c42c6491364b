import sys

from quickwood.cli import main

sys.exit(main())
