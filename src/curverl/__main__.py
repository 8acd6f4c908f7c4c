from curverl.cli.main import main

raise SystemExit(main())
