from tprank.cli import main

main()
