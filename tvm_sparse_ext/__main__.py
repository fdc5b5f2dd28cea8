"""`python -m tvm_sparse_ext`."""

from .tools.cli import main

raise SystemExit(main())
