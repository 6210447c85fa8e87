from neurosym.cli import main

raise SystemExit(main())
