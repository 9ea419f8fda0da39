from tensorstore_py._cli.main import main

raise SystemExit(main())
