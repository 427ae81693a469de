from onecopy.cli import main

main()
