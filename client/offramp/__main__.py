from offramp.cli import main

main(prog_name="offramp")
