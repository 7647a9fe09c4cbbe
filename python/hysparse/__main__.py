from hysparse.cli import main

main()
