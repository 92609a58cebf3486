"""`python -m tidelog_node` is the `tidelog` command."""

from tidelog_node.cli.main import main

main(prog_name="tidelog")
