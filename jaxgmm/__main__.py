from jaxgmm.cli import main

main()
