"""This module runs the command line for `python -m roamcast`."""

from roamcast.cli import main

main()
