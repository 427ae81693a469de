from onecopy.cli.app import main

main()
