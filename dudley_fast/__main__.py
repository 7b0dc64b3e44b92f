"""`python -m dudley_fast` is `dudley-fast`."""

from .cli import main

raise SystemExit(main())
