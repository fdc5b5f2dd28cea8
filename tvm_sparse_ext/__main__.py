"""`python -m tvm_sparse_ext`."""

from .cli import main

raise SystemExit(main())
