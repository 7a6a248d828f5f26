from jaxkv.cli import main

main()
