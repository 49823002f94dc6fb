from lab.cli.commands import main

main()
