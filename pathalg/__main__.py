from pathalg.cli.main import main

main()
