"""``python -m ircomp`` is the ``ircomp`` command."""

from ircomp.cli import main

raise SystemExit(main())
