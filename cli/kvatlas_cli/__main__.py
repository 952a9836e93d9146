from kvatlas_cli.main import main

main()
